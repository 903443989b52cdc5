//! Each kind of object, and each way to read one, while a transaction has changed it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, seek};
use undo_mount::{Error, Mount, Options};

use crate::support::Site;

#[test]
fn every_kind_of_object_looks_as_it_does_in_the_root() {
    let script =
        r"mkdir -p d/e; echo x > d/e/f; ln d/e/f g; ln -s d/e s; mkfifo pipe; : > $(printf '\377'); touch -d @-5.25 g";
    let Some(site) = Site::new(script) else { return };
    let describe = r"find . -name .undo -prune -o -type d -printf '%p %m\n' -o -printf '%p %y %m %s %n %i %T@ %l\n' | sort | cat -v";
    assert_eq!(site.in_view(describe), site.in_root(describe));
    assert_eq!(
        site.in_view("cat s/f; ls -a d; test ! -e .undo; stat -f -c %S ."),
        site.in_root("cat g; ls -a d; stat -f -c %S .")
    );
    assert_eq!(fs::write(site.view("g"), "").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    assert_eq!(fs::metadata(site.view(&"n".repeat(300))).unwrap_err().kind(), ErrorKind::InvalidFilename);
}

#[test]
fn a_program_runs_and_a_mapping_reads_while_their_files_are_overwritten() {
    let Some(site) = Site::new("cp /bin/sh sh; seq 50000 > text") else { return };
    let text = site.in_root("cat text");
    let _txn = site.begin(|txn| {
        txn.write_at("sh", vec![0; 50_000], 0)?;
        txn.chmod("sh", 0o600)?;
        txn.truncate("text", 10)
    });
    assert_eq!(site.in_view("./sh -c 'echo runs'"), "runs\n");
    #[allow(unsafe_code)]
    // SAFETY: nothing is committed while the mapping lasts.
    let mapping = unsafe { memmap2::Mmap::map(&File::open(site.view("text")).unwrap()) }.unwrap();
    assert!(mapping[..] == *text.as_bytes());
}

#[test]
fn holes_are_reported_and_never_hide_committed_data() {
    let Some(site) = Site::new("truncate -s 1G sparse; echo data >> sparse; ln sparse twin; seq 9999 > full") else {
        return;
    };
    let file = File::open(site.view("sparse")).unwrap();
    assert_eq!([SeekFrom::Data(0), SeekFrom::Hole(0)].map(|from| seek(&file, from).unwrap()), [1 << 30, 0]);
    assert_eq!(seek(&file, SeekFrom::Data(2 << 30)), Err(rustix::io::Errno::NXIO));
    assert!(file.metadata().unwrap().blocks() < 1000);

    let size = fs::metadata(site.store.root().join("full")).unwrap().len();
    let _txn = site.begin(|txn| txn.truncate("full", 0).and_then(|()| txn.truncate("full", size)));
    let file = File::open(site.view("full")).unwrap();
    assert_eq!([SeekFrom::Data(0), SeekFrom::Hole(0)].map(|from| seek(&file, from).unwrap()), [0, size]);
    assert!(file.metadata().unwrap().blocks() * 512 >= size);
}

#[test]
fn links_are_counted_as_committed() {
    let Some(site) = Site::new("mkdir d; for f in a b; do echo $f > $f; ln $f d/$f; done") else { return };
    let txn = site.begin(|txn| {
        (0..300).try_for_each(|n| txn.link("a", format!("a{n}")))?;
        txn.rename("a0", "d/a0")?;
        txn.unlink("d/b")
    });
    assert_eq!(site.in_view("stat -c %h a b"), "2\n2\n");
    txn.commit().unwrap();
    assert_eq!(site.in_view("stat -c %h a b"), "302\n1\n");
}

#[test]
fn other_users_are_held_to_the_committed_modes_and_acls() {
    if !rustix::process::geteuid().is_root() || !undo_testing::has_program("setfacl") {
        return undo_testing::skip("it needs root and setfacl");
    }
    let script = "touch open shut granted denied; chmod 600 shut granted; setfacl -m u:65534:r granted; setfacl -m u:65534:- denied";
    let Some(site) = Site::new(script) else { return };
    let readable = || {
        site.in_view(
            "setpriv --reuid 65534 --regid 65534 --clear-groups sh -c 'for f in *; do cat $f && echo $f; done; :'",
        )
    };
    let txn = site.begin(|txn| {
        txn.chmod("shut", 0o644)?;
        txn.chmod("open", 0o600)?;
        ["granted", "denied"].into_iter().try_for_each(|path| txn.remove_xattr(path, "system.posix_acl_access"))?;
        txn.chmod("granted", 0o600)
    });
    assert_eq!(readable(), "granted\nopen\n");
    txn.commit().unwrap();
    assert_eq!(readable(), "denied\nshut\n");
}

#[test]
fn a_large_directory_is_listed_once_through_a_commit() {
    const FILES: usize = 12_000;
    let Some(site) = Site::new(&format!("mkdir d; cd d; seq -f file-%05g {FILES} | xargs touch")) else { return };
    let mut entries =
        fs::read_dir(site.view("d")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = entries.by_ref().take(10).collect();
    site.commit(|txn| txn.unlink("d/file-00001").and_then(|()| txn.put("d/a", "")).and_then(|()| txn.put("d/b", "")));
    names.extend(entries);
    assert!(names.into_iter().eq((1..=FILES).map(|n| format!("file-{n:05}"))));
    assert_eq!(site.in_view("ls d | head -3"), "a\nb\nfile-00002\n");
}

#[test]
fn a_deep_directory_is_found_again_after_its_handle_is_closed() {
    use rustix::fs::{Mode, OFlags, mkdirat, openat};
    let Some(site) = Site::new("mkdir many; cd many; seq 1500 | xargs touch") else { return };
    let down = |dir: File| File::from(openat(dir, "d", OFlags::PATH, Mode::empty()).unwrap());
    let make = |dir: File, _| mkdirat(&dir, "d", Mode::RWXU).map(|()| down(dir)).unwrap();
    let bottom = (0..3000).fold(File::open(site.store.root()).unwrap(), make);
    mkdirat(&bottom, "end", Mode::RWXU).unwrap();

    let bottom = (0..3000).fold(File::open(site.view("")).unwrap(), |dir, _| down(dir));
    site.in_view("cat many/*");
    openat(&bottom, "end", OFlags::RDONLY, Mode::empty()).unwrap();
    site.in_root("rm -r d");
}

#[test]
fn an_unfit_mount_point_is_refused() {
    let Some(site) = Site::new("mkdir inside; ln -s root/inside ../alias; touch ../file") else { return };
    for (dir, reason) in
        [("root", "within"), ("alias", "within"), (".", "hide"), ("file", "not a directory"), ("view", "another")]
    {
        let error = Mount::new(site.store.nodes(), site.top.path().join(dir), &Options::default()).unwrap_err();
        assert!(matches!(error, Error::Refused { .. }) && error.to_string().contains(reason), "{dir}: {error}");
    }
}
