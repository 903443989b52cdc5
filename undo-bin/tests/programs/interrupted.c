/* interrupted CALL: makes one change that cannot be made twice, under a handler of SIGUSR1 that makes a change too. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void handle(int signal) {
    (void)signal;
    if (write(1, "handling\n", 9) != 9 || mkdir("handled", 0777)) _exit(3);
}

static int create(void) {
    int next = dup(1), fd = close(next) ? -1 : open("conf", O_WRONLY | O_CREAT | O_EXCL, 0666);
    return fd != next || write(fd, "new\n", 4) != 4;
}

int main(int argc, char **argv) {
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    if (argc != 2 || sigaction(SIGUSR1, &action, NULL) || dprintf(1, "%d\n", getpid()) < 0) return 2;
    int failed = !strcmp(argv[1], "create")   ? create()
                 : !strcmp(argv[1], "mkdir")  ? mkdir("conf", 0777)
                 : !strcmp(argv[1], "link")   ? link("log", "conf")
                 : !strcmp(argv[1], "unlink") ? unlink("conf")
                 : !strcmp(argv[1], "rename") ? rename("conf", "moved")
                                              : renameat2(AT_FDCWD, "conf", AT_FDCWD, "mapped", RENAME_EXCHANGE);
    if (failed) perror(argv[1]);
    return failed != 0;
}
