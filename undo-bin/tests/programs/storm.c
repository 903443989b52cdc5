/* storm MICROSECONDS ROUNDS: makes changes that cannot be made twice, while a timer sends signals at that interval. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

static volatile sig_atomic_t signals;

static void count(int signal) {
    (void)signal;
    signals++;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int interval = atoi(argv[1]), rounds = atoi(argv[2]), wrong = 0;
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, interval}, {0, interval}};
    if (sigaction(SIGALRM, &action, NULL) || setitimer(ITIMER_REAL, &timer, NULL)) return 2;
    for (int round = 0; round < rounds; round++) {
        int next = dup(1);
        close(next);
        wrong += mkdir("d", 0777) != 0;
        wrong += open("d/f", O_WRONLY | O_CREAT | O_EXCL, 0666) != next;
        close(next);
        wrong += rename("d/f", "f") != 0;
        wrong += rmdir("d") != 0;
    }
    printf("%d of %d calls went wrong, among %d signals\n", wrong, 4 * rounds, signals);
    return wrong != 0;
}
