//! How often commands under `run` make the disk flush, as the kernel counts it.

use crate::check;

/// A sync takes one flush or two, by the filesystem. Without logging ahead each of these commands takes over 600.
#[test]
fn a_command_that_changes_many_files_takes_few_flushes() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        check(&format!(
            r#"truncate -s 400M image; needs mkfs.{filesystem} -q image; mkdir m; needs mount -o loop image m; cd m
            stat=/sys/block/$(basename "$(findmnt -no SOURCE .)")/stat
            flushes() {{ awk '{{print $16}}' $stat; }}
            within() {{ sync -f .; before=$(flushes); run "$2"; taken=$(($(flushes) - before)); [ $taken -le $1 ]; }}
            set +x; for d in $(seq 30); do mkdir -p tree/$d; for f in $(seq 20); do echo $f > tree/$d/$f; done; done; set -x
            run 'touch first'; needs test "$(flushes)" -gt 0

            within 0 true
            within 30 'echo new > tree/1/1'
            within 30 'touch tree/2/new; rm tree/3/1; mv tree/2/new tree/2/1; touch tree/3/1'
            within 150 'sed -i s/^/x/ tree/*/*'
            within 150 'for file in tree/*/*; do echo new > $file; done'
            within 150 'chmod -R o-r tree'
            within 150 'cp -a tree copy'
            within 150 'rm -r tree'
            within 0 true"#
        ));
    }
}
