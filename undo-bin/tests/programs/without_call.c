/* without_call FEATURE COMMAND...: runs a command as if its filesystem lacked one feature. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The call fails if that argument has any of those bits. */
static const struct { const char *feature; unsigned call, argument, bits, error; } lacks[] = {
    {"O_TMPFILE", SYS_openat, 2, O_TMPFILE & ~O_DIRECTORY, EOPNOTSUPP},
    {"RENAME_EXCHANGE", SYS_renameat2, 4, RENAME_EXCHANGE, EINVAL},
    {"RENAME_NOREPLACE", SYS_renameat2, 4, RENAME_NOREPLACE, EINVAL},
    {"hard links", SYS_linkat, 1, ~0u, EPERM},
    {"hole punching", SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE, EOPNOTSUPP},
    {"symbolic links", SYS_symlinkat, 0, ~0u, EPERM},
};

int main(int argc, char **argv) {
    for (size_t i = 0; argc > 2 && i < sizeof lacks / sizeof *lacks; i++) {
        if (strcmp(argv[1], lacks[i].feature)) continue;
        struct sock_filter code[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, lacks[i].call, 0, 3),
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * lacks[i].argument),
            BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, lacks[i].bits, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | lacks[i].error),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog program = {sizeof code / sizeof *code, code};
        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) return 126;
        execvp(argv[2], argv + 2);
    }
    return 127;
}
