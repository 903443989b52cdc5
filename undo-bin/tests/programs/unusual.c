/* unusual secretive|futuristic PATH...: makes each file, and prints the errno. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    /* The first hides its memory, as ssh-agent does. The second uses a flag of openat2 that no kernel has yet. */
    int is_secretive = !strcmp(argv[1], "secretive");
    uint64_t how[] = {O_WRONLY | O_CREAT | (is_secretive ? 0 : 1ull << 62), 0666, 0};
    if (is_secretive && prctl(PR_SET_DUMPABLE, 0)) return 2;
    for (int i = 2; i < argc; i++) printf("%d\n", syscall(SYS_openat2, AT_FDCWD, argv[i], how, sizeof how) < 0 ? errno : 0);
    return 0;
}
