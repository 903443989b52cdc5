//! A filesystem in a loop image, which can lose its power.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use linux_raw_sys::loop_device::{LOOP_GET_STATUS64, LOOP_SET_STATUS64, loop_info64};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::shell::{Process, Run, cmd, retry};

/// The same request on ext4, XFS and btrfs.
const SHUTDOWN: libc::Ioctl = 0x8004_587D_u32 as libc::Ioctl;
const WITHOUT_FLUSH: u32 = 2;

/// A directory with the mount point, and the image's file.
pub(crate) struct Image(tempfile::TempDir, PathBuf);

impl Image {
    pub(crate) fn new(filesystem: &str, size: u64) -> Result<Image> {
        let dir = tempfile::tempdir()?;
        let file = dir.path().join("image");
        File::create(&file)?.set_len(size)?;
        cmd!(format!("mkfs.{filesystem}"), "-q", &file).text()?;
        Image(dir, file).mounted()
    }

    /// Like [`Image::new`], where any user can reach the mount point.
    pub(crate) fn for_any_user(filesystem: &str, size: u64) -> Result<Image> {
        let image = Image::new(filesystem, size)?;
        std::fs::set_permissions(&image.0, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        Ok(image)
    }

    /// An image in `file`, which holds only zeros. The kernel gets no tables to clear in the background.
    pub(crate) fn ext4_in(file: PathBuf) -> Result<Image> {
        cmd!("mkfs.ext4", "-q", "-E", "nodiscard,assume_storage_prezeroed=1", &file).text()?;
        Image(tempfile::tempdir()?, file).mounted()
    }

    fn mounted(self) -> Result<Image> {
        std::fs::create_dir(self.mount_point())?;
        self.mount().map(|()| self)
    }

    pub(crate) fn mount_point(&self) -> PathBuf {
        self.0.path().join("mount")
    }

    fn mount(&self) -> Result<()> {
        cmd!("mount", "-o", "loop", &self.1, self.mount_point()).run()
    }

    fn unmount(&self) -> Result<()> {
        if cmd!("mountpoint", "-q", self.mount_point()).status()?.code() == Some(32) {
            return Ok(());
        }
        // A dead process's io_uring holds its files for a moment.
        retry(Duration::from_millis(10), || cmd!("umount", self.mount_point()).text().map(drop))?;
        // A mount namespace that any program has made meanwhile keeps the filesystem alive, and still shut down.
        retry(Duration::from_millis(10), || {
            let devices = cmd!("losetup", "--associated", &self.1).text()?;
            ensure!(devices.is_empty(), "the image is still in use, perhaps in another mount namespace: {devices}");
            Ok(())
        })
    }

    /// Keeps a copy of the image, and says so in `error`.
    pub(crate) fn keep_for(&self, error: anyhow::Error) -> anyhow::Error {
        let copy = self.0.path().with_extension("img");
        match self.unmount().and_then(|()| cmd!("cp", "--sparse=always", &self.1, &copy).run()) {
            Ok(()) => error.context(format!("the image is kept as {copy:?}")),
            Err(other) => error.context(other),
        }
    }

    pub(crate) fn remount(&self) -> Result<()> {
        self.unmount().and_then(|()| self.mount())
    }

    /// Drops all that is not flushed. `daemon` is stopped first, so that it acknowledges nothing afterwards.
    pub(crate) fn cut_power(&self, daemon: &Process, neighbour_syncs: bool) -> Result<()> {
        let until = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        daemon.signal(Signal::STOP)?;
        for attempt in 1u32.. {
            if rustix::process::waitid(WaitId::Pid(Pid::from_child(&daemon.0)), until)?.is_some() {
                break;
            } else if attempt % 2000 == 0 {
                // A thread that is exiting waits for its io_uring worker, so the stop never ends if that came first.
                daemon.signal(Signal::CONT)?;
                std::thread::sleep(Duration::from_millis(10));
                daemon.signal(Signal::STOP)?;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        if neighbour_syncs {
            // This commits the filesystem's journal, and so keeps changes whose undo records were not flushed.
            let mut neighbour = File::create(self.mount_point().join("neighbour"))?;
            neighbour.write_all(b"x").and_then(|()| neighbour.sync_all())?;
        }
        self.shut_down()
    }

    /// From now on, no write reaches the image.
    pub(crate) fn shut_down(&self) -> Result<()> {
        let mounted = File::open(self.mount_point())?;
        let device = |file: &File| rustix::fs::fstat(file).map(|stat| stat.st_dev);
        ensure!(device(&mounted)? != device(&File::open(self.0.path())?)?, "the image is not mounted");
        // SAFETY: the request reads one `u32` through the pointer, which is valid for the call.
        if unsafe { libc::ioctl(mounted.as_raw_fd(), SHUTDOWN, &WITHOUT_FLUSH) } != 0 {
            let error = std::io::Error::last_os_error();
            ensure!(error.raw_os_error() == Some(libc::ENOTTY), "cannot shut the image down: {error}");
            self.shrink_device().context("cannot shrink the image's loop device")?;
        }
        let probe = File::create(self.mount_point().join("after-the-cut"));
        let flushed = probe.and_then(|mut probe| probe.write_all(b"x").and_then(|()| probe.sync_all()));
        ensure!(flushed.is_err(), "the image still takes writes");
        Ok(())
    }

    /// Leaves the loop device one sector, so that all I/O fails. Before Linux 6.19, btrfs has no request to shut down.
    fn shrink_device(&self) -> Result<()> {
        let name = cmd!("losetup", "--noheadings", "--output", "NAME", "--associated", &self.1).text()?;
        let device = File::options().read(true).write(true).open(name.trim())?;
        // SAFETY: the struct holds only integers, and each request reads or writes one through a valid pointer.
        let is_done = unsafe {
            let mut status: loop_info64 = std::mem::zeroed();
            libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64 as libc::Ioctl, &raw mut status) == 0 && {
                status.lo_sizelimit = 512;
                libc::ioctl(device.as_raw_fd(), LOOP_SET_STATUS64 as libc::Ioctl, &raw const status) == 0
            }
        };
        ensure!(is_done, std::io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if let Err(error) = self.unmount() {
            eprintln!("{error:#}");
        }
    }
}
