/* Changes a file that exists by every road that Linux has, and never truncates it at its opening.
 *
 *   roads FILE SEED   makes the changes that SEED decides, the same on any filesystem that has the calls
 *   roads FILE        prints the file's size, mtime and holes
 *
 * Each seed takes some roads on which the writes can be watched, then one on which they cannot, and then more. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/fs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOAPPEND 0x20
#define LONGEST (1 << 20)

static const char *path;
static int fd, source;
static off_t at;
static size_t len;
static _Alignas(4096) char bytes[LONGEST];

static long must_at(long result, int line) {
    if (result < 0) {
        fprintf(stderr, "roads.c:%d: %s\n", line, strerror(errno));
        exit(1);
    }
    return result;
}
#define must(call) must_at((long)(call), __LINE__)
/* Not every filesystem or kernel has it. */
#define try(call) must((call) < 0 && errno != EOPNOTSUPP ? -1 : 0)

static off_t size(void) {
    struct stat meta;
    must(stat(path, &meta));
    return meta.st_size;
}

/* The next change lies within the file. */
static void choose(void) {
    len = 1 + random() % (random() % 4 ? 9000 : LONGEST);
    at = random() % (size() - len - 4096);
    memset(bytes, 1 + random() % 255, len);
    must(pwrite(source, bytes, len, 0));
}

static void scribble(int to) {
    must(pwrite(to, bytes, len, at));
    must(close(to));
}

static int appender(int access) {
    int first = must(open(path, access | O_APPEND)), second = must(dup(first));
    must(close(first));
    return second;
}

static void *crowd(void *unused) {
    for (int i = 0; i < 20; i++) must(write(fd, bytes, len < 9000 ? len : 9000));
    return unused;
}

static void watched_road(void) {
    choose();
    struct iovec parts[] = {{bytes, len / 3}, {bytes, 0}, {bytes, len - len / 3}};
    off_t zero = 0, block = at / 4096 * 4096;
    int other, ends[2];
    pthread_t thread;
    must(lseek(fd, at, SEEK_SET));
    switch (random() % 21) {
    case 0: must(write(fd, bytes, len)); must(write(fd, "!", 1)); break;
    case 1: must(writev(fd, parts, 3)); break;
    case 2: must(pwrite(fd, bytes, len, at)); break;
    case 3: must(pwritev(fd, parts, 3, at)); break;
    case 4: must(pwritev2(fd, parts, 3, -1, 0)); break;
    case 5: must(pwritev2(fd, parts, 3, at, RWF_APPEND)); break;
    case 6: must(pwrite(fd, bytes, len, size() + at)); break;
    case 7: must(ftruncate(fd, size() - len)); must(ftruncate(fd, size() + len)); break;
    case 8: must(truncate(path, size() - len)); must(truncate(path, size() + len)); break;
    case 9: must(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, len)); break;
    case 10: try(fallocate(fd, FALLOC_FL_ZERO_RANGE, at, len)); break;
    case 11: try(fallocate(fd, FALLOC_FL_INSERT_RANGE, block, 8192)); break;
    case 12: try(fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, block, 4096)); break;
    case 13: must(fallocate(fd, 0, size(), len)); break;
    case 14: must(copy_file_range(source, &zero, fd, &at, len, 0)); break;
    case 15:
        must(pipe(ends));
        must(splice(ends[0], NULL, fd, &at, must(write(ends[1], bytes, len % 4000 + 1)), 0));
        break;
    case 16: scribble(must(open(path, O_RDWR | O_APPEND))); break;
    case 17:
        other = appender(O_WRONLY);
        must(fallocate(other, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, len));
        must(ftruncate(other, size() - len));
        scribble(other);
        break;
    case 18:
        if (must(fork()) == 0) _exit(crowd(NULL) != NULL);
        pthread_create(&thread, NULL, crowd, NULL);
        crowd(NULL);
        pthread_join(thread, NULL);
        must(wait(&other) < 0 || other ? -1 : 0);
        break;
    case 19:
        other = must(open(path, O_WRONLY | O_DIRECT));
        must(lseek(other, block, SEEK_SET));
        must(write(other, bytes, 4096));
        must(close(other));
        break;
    case 20:
        sprintf(bytes, "/proc/self/fd/%d", fd);
        other = must(open(bytes, O_WRONLY));
        memset(bytes, 7, 32);
        scribble(other);
    }
}

static void mapped(int of, int protection) {
    off_t whole = size();
    char *map = (char *)must(mmap(NULL, whole, protection, MAP_SHARED, of, 0));
    must(mprotect(map, whole, PROT_READ | PROT_WRITE));
    memcpy(map + at, bytes, len);
    must(munmap(map, whole));
}

static int passed(int sent, int in_a_batch) {
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    char byte = 0;
    struct iovec part = {&byte, 1};
    struct mmsghdr batch[] = {{{.msg_iov = &part, .msg_iovlen = 1}}, {{NULL, 0, &part, 1, &control, sizeof control}}};
    int ends[2];
    memcpy(CMSG_DATA(&control.header), &sent, sizeof sent);
    must(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    if (in_a_batch) {
        must(sendmmsg(ends[0], batch, 2, 0));
        must(read(ends[1], &byte, 1));
    } else {
        must(sendmsg(ends[0], &batch[1].msg_hdr, 0));
    }
    must(recvmsg(ends[1], &batch[1].msg_hdr, 0));
    memcpy(&sent, CMSG_DATA(&control.header), sizeof sent);
    return sent;
}

static void unseen_road(int road) {
    choose();
    struct iovec part = {bytes, len};
    struct iocb operation = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd, .aio_buf = (long)bytes, .aio_nbytes = len, .aio_offset = at};
    struct iocb *operations[] = {&operation};
    struct file_clone_range clone = {source, 0, 4096, at / 4096 * 4096};
    struct io_event event;
    struct rlimit limit;
    aio_context_t context = 0;
    off_t zero = 0;
    int other;
    must(lseek(fd, at, SEEK_SET));
    switch (road) {
    case 0: scribble(must(dup(fd))); break;
    case 1: scribble(must(dup2(fd, 200))); break;
    case 2: scribble(must(dup3(fd, 1000, O_CLOEXEC))); break;
    case 3: scribble(must(fcntl(fd, F_DUPFD, 0))); break;
    case 4: scribble(must(fcntl(fd, F_DUPFD_CLOEXEC, 0))); break;
    case 5: mapped(fd, PROT_READ | PROT_WRITE); break;
    case 6: mapped(fd, PROT_READ); break;
    case 7: mapped(appender(O_RDWR), PROT_READ); break;
    case 8: scribble(passed(fd, 0)); break;
    case 9: scribble(passed(fd, 1)); break;
    case 10: scribble(must(syscall(SYS_pidfd_getfd, must(syscall(SYS_pidfd_open, getpid(), 0)), fd, 0))); break;
    case 11: must(sendfile(fd, source, &zero, len)); break;
    case 12: must(copy_file_range(source, &zero, fd, NULL, len, 0)); break;
    case 13: must(ftruncate(source, 4096)); try(ioctl(fd, FICLONERANGE, &clone)); break;
    case 14: other = appender(O_WRONLY); must(fcntl(other, F_SETFL, 0)); scribble(other); break;
    case 15: try(pwritev2(appender(O_WRONLY), &part, 1, at, NOAPPEND)); break;
    case 16: must(close(0)); must(must(open(path, O_WRONLY)) == 0 ? 0 : -1); must(pwrite(0, bytes, len, at)); break;
    case 17:
        must(syscall(SYS_io_setup, 1, &context));
        must(syscall(SYS_io_submit, context, 1, operations));
        must(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
        break;
    case 18:
        must(getrlimit(RLIMIT_NOFILE, &limit));
        limit.rlim_cur = 256;
        must(setrlimit(RLIMIT_NOFILE, &limit));
        scribble(must(open(path, O_WRONLY)));
        break;
    case 19:
        for (int i = 0; i < 70; i++) other = must(open(path, O_WRONLY));
        scribble(other);
    }
}

static void describe(void) {
    struct stat meta;
    fd = must(open(path, O_RDONLY));
    /* A page in the cache can make unwritten space look like data. */
    must(fsync(fd));
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    must(fstat(fd, &meta));
    printf("%ld bytes, mtime %ld.%09ld, data", meta.st_size, meta.st_mtim.tv_sec, meta.st_mtim.tv_nsec);
    for (off_t end = 0; (at = lseek(fd, end, SEEK_DATA)) >= 0;) printf(" %ld-%ld", at, end = must(lseek(fd, at, SEEK_HOLE)));
}

int main(int count, char **arguments) {
    path = arguments[1];
    if (count == 2) return describe(), 0;
    int seed = atoi(arguments[2]);
    srandom(seed + 1);
    source = must(open(".", O_TMPFILE | O_RDWR, 0600));
    fd = must(open(path, O_RDWR));
    /* Few, or the file might be saved whole before the road that is to be tried. */
    for (int left = seed < 20 ? 2 : 12; left > 0; left--) watched_road();
    unseen_road(seed);
    for (int left = 2; left > 0; left--) watched_road();
    return 0;
}
