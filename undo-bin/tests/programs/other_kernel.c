/* other_kernel old|listening COMMAND...: runs a command as if under Linux 5.10, or under another seccomp listener. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define WHEN(test, value, length) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, length)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

enum { NEWEST_CALL = 440, WAIT_KILLABLE_RECV = 1 << 5, NOTIF_SET_FLAGS = 0x40082104 };

int main(int argc, char **argv) {
    struct sock_filter allow[] = {ALLOW}, old[] = {
        LOAD(nr),
        WHEN(BPF_JGT, NEWEST_CALL, 1), FAIL(ENOSYS),
        WHEN(BPF_JEQ, SYS_seccomp, 4), LOAD(args[1]), WHEN(BPF_JSET, WAIT_KILLABLE_RECV, 1), FAIL(EINVAL), ALLOW,
        WHEN(BPF_JEQ, SYS_ioctl, 3), LOAD(args[1]), WHEN(BPF_JEQ, NOTIF_SET_FLAGS, 1), FAIL(EINVAL),
        ALLOW,
    };
    if (argc < 3 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) return 126;
    if (!strcmp(argv[1], "old")) {
        struct sock_fprog program = {sizeof old / sizeof *old, old};
        if (personality(UNAME26) < 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) return 126;
    } else {
        struct sock_fprog program = {1, allow};
        int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
        if (listener < 0 || fcntl(listener, F_SETFD, 0)) return 126;
    }
    execvp(argv[2], argv + 2);
    return 127;
}
