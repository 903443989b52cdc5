//! Calls that change another object than the one that their path or descriptor leads to.

/// It makes one such call on the file `f`.
const PROGRAM: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <sys/fanotify.h>
#include <sys/ioctl.h>
struct request { unsigned fd; void *path; unsigned flags; void *in; unsigned in_len; void *out; unsigned *out_len; };
struct operation { unsigned code; int error; void *name, *value; unsigned len, flags; };
struct batch { struct request file; unsigned count; struct operation *operations; };
int main(int count, char **words) {
    char handle[64], value[8] = "v"; unsigned len; int dir = open(".", O_RDONLY), result, how = words[1][0];
    if (ioctl(dir, _IOWR(0x58, 105, struct request), &(struct request){.path = "f", .out = handle, .out_len = &len})) return 2;
    struct request file = {.flags = how == *"w" ? O_RDWR : O_RDONLY, .in = handle, .in_len = len};
    struct operation both[] = {{1, 0, "k", value, 8}, {how == *"s" ? 2 : 1, 0, "k", value, 1}};
    if (how == *"w" || how == *"r") result = ioctl(dir, _IOWR(0x58, 107, struct request), &file);
    else if (how == *"n") result = fanotify_init(0, O_RDWR);
    else result = ioctl(dir, _IOW(0x58, 123, struct batch), &(struct batch){file, 2, both});
    if (result < 0) perror("failed");
    return result < 0;
}"#;

#[test]
fn xfs_handles_and_fanotify_can_read_and_not_write() {
    crate::check(&format!(
        r#"echo '{PROGRAM}' > call.c; needs cc -o call call.c
        truncate -s 300M image; needs mkfs.xfs -q image; mkdir m; needs mount -o loop image m; mkdir m/app; cd m/app; echo old > f
        for how in write set; do call $how; refused "not permitted" run "call $how"; done
        refused "not permitted" run "call notify"
        run "call read; call get""#
    ));
}

#[test]
fn a_subvolume_that_holds_the_root_cannot_be_deleted() {
    crate::check(
        r#"truncate -s 300M image; needs mkfs.btrfs -q image; mkdir m; needs mount -o loop image m; cd m
        for name in app other; do btrfs subvolume create $name; done; echo old > app/f; cd app
        refused busy run "btrfs subvolume delete ../app"
        refused "not permitted" run "btrfs subvolume delete -i $(btrfs inspect-internal rootid .) .."
        run "btrfs subvolume delete ../other"; same "$(ls ..) $(cat f)" "app old""#,
    );
}
