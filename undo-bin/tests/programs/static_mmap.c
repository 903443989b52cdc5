// Changes the first byte of the file "mapped" through a shared mapping, with no C library and no loader.
#include <sys/syscall.h>

static long call(long number, long a, long b, long c, long d, long e) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#endif
}

void _start(void) {
    enum { CWD = -100, READ_WRITE = 2, PROT_READ_WRITE = 3, SHARED = 1 };
    long fd = call(SYS_openat, CWD, (long)"mapped", READ_WRITE, 0, 0);
    *(volatile char *)call(SYS_mmap, 0, 1, PROT_READ_WRITE, SHARED, fd) = 'M';
    call(SYS_exit, 0, 0, 0, 0, 0);
}
