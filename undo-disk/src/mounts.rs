//! The process's table of mounts.

use std::io;

/// Whether something is mounted beneath the directory whose absolute path is `dir`.
pub(super) fn any_beneath(dir: &[u8]) -> io::Result<bool> {
    Ok(lists_one_beneath(&std::fs::read("/proc/self/mountinfo")?, dir))
}

/// The options of the filesystem that has the mount number `id`. They are a line's last field.
///
/// The table leaves out a mount whose top lies outside a chroot, and then there are none.
pub(super) fn options(id: u64) -> io::Result<Vec<String>> {
    let (table, start) = (std::fs::read("/proc/self/mountinfo")?, format!("{id} "));
    let table = String::from_utf8_lossy(&table);
    let options = table.lines().find(|line| line.starts_with(&start)).and_then(|line| line.rsplit(' ').next());
    Ok(options.into_iter().flat_map(|options| options.split(',')).map(String::from).collect())
}

/// The fifth field of a line is the mount point, with four characters written in octal: see proc_pid_mountinfo(5).
fn lists_one_beneath(table: &[u8], dir: &[u8]) -> bool {
    let escape =
        |&byte: &u8| if b" \t\n\\".contains(&byte) { format!("\\{byte:03o}").into_bytes() } else { vec![byte] };
    let prefix: Vec<u8> = dir.iter().flat_map(escape).chain([b'/']).collect();
    let mut points = table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(4));
    points.any(|point| point.starts_with(&prefix))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_mount_below_whole_names_counts() {
        let table = b"20 1 8:1 / / rw - ext4 /dev/a rw\n21 20 0:9 / /srv/my\\040app/cache rw - tmpfs none rw\n";
        let dirs = ["/srv", "/srv/my app", "/srv/my", "/srv/my app/cache"];
        assert_eq!(dirs.map(|dir| super::lists_one_beneath(table, dir.as_bytes())), [true, true, false, false]);
    }
}
