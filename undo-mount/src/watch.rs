//! Learning through inotify of what other programs change in the root directly.
//!
//! Each directory that the kernel knows is watched from before anything in it is read. The store's own uncommitted
//! changes and undo cause events too, and cannot be told apart. So an event only makes a name or an object suspect, and
//! what the kernel is told next is the committed state, as always.

use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Once;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use undo_fs::FileType;
use undo_fs::nodes::Node;

use crate::Shared;
use crate::invalidate::Suspects;
use crate::kernel::Extent;

pub(crate) type Watch = i32;

/// Events gather for this long, so that a run of commits does not wake the thread for each.
const PAUSE: Duration = Duration::from_millis(20);
/// The thread rests this many times as long as it has worked, which bounds its share of a core during a large transaction.
const REST: u32 = 4;
/// The most events in one round, which is the default length of the kernel's queue.
const MAX_EVENTS: usize = 16_384;
const NAMES: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);
/// A write through a mapping shows only when the file is closed.
const WRITES: ReadFlags = ReadFlags::MODIFY.union(ReadFlags::CLOSE_WRITE);

#[derive(Debug)]
pub(crate) struct Inotify {
    events: OwnedFd,
    stop: OwnedFd,
    /// Half of the user's limit, which its other programs share.
    max_watches: usize,
    has_warned: Once,
}

impl Inotify {
    pub(crate) fn new() -> io::Result<Inotify> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|cause| io::Error::other(format!("inotify: {cause}; see fs.inotify.max_user_instances")))?;
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")?;
        let max_watches = limit.trim().parse::<usize>().map_err(io::Error::other)? / 2;
        Ok(Inotify { events, stop: eventfd(0, EventfdFlags::CLOEXEC)?, max_watches, has_warned: Once::new() })
    }

    /// `count` is the number of watches so far. Files get only half of the room, since directories matter more.
    pub(crate) fn add(&self, node: &Node, count: usize) -> Option<Watch> {
        let is_dir = node.kind() == FileType::Dir;
        let path = format!("/proc/self/fd/{}", node.descriptor()?.as_raw_fd());
        let wanted = WatchFlags::from_bits_retain((NAMES | WRITES | ReadFlags::ATTRIB).bits());
        let has_room = count < if is_dir { self.max_watches } else { self.max_watches / 2 };
        let added = if has_room { inotify::add_watch(&self.events, path, wanted) } else { Err(Errno::NOSPC) };
        if is_dir && added == Err(Errno::NOSPC) {
            let warning = "further directories of the mount are cached for a second; see fs.inotify.max_user_watches";
            self.has_warned.call_once(|| tracing::warn!("{warning}"));
        }
        added.ok()
    }

    pub(crate) fn remove(&self, watch: Watch) {
        let _gone_with_its_object = inotify::remove_watch(&self.events, watch);
    }

    pub(crate) fn stop(&self) {
        if let Err(error) = rustix::io::write(&self.stop, &1u64.to_ne_bytes()) {
            tracing::error!(%error, "the mount's watcher cannot be stopped");
        }
    }

    /// Waits for an event, and then for `pause`. Returns false if it is stopped.
    fn wait(&self, pause: Duration) -> io::Result<bool> {
        let mut fds = [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.events, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        let pause = Timespec::try_from(pause).map_err(io::Error::other)?;
        Ok(rustix::io::retry_on_intr(|| poll(&mut fds[..1], Some(&pause)))? == 0)
    }
}

/// Passes events on to the kernel's cache, until [`Inotify::stop`].
pub(crate) fn run(shared: &Shared) {
    let work = || -> io::Result<()> {
        let mut rest_until = Instant::now();
        while shared.inotify.wait(PAUSE.max(rest_until.saturating_duration_since(Instant::now())))? {
            let began = Instant::now();
            shared.invalidate(gather(shared)?);
            rest_until = Instant::now() + began.elapsed() * REST;
        }
        Ok(())
    };
    if let Err(error) = work() {
        tracing::error!(%error, "direct changes to the root now take up to a minute to show in the mount");
    }
}

fn gather(shared: &Shared) -> io::Result<Suspects> {
    let (mut buffer, mut suspects) = (vec![MaybeUninit::uninit(); 64 << 10], Suspects::default());
    let mut events = inotify::Reader::new(&shared.inotify.events, &mut buffer);
    for count in 0.. {
        if count > MAX_EVENTS && events.is_buffer_empty() {
            break;
        }
        let event = match events.next() {
            Err(Errno::AGAIN) => break,
            event => event?,
        };
        let (kind, mut table) = (event.events(), shared.table.lock());
        if kind.contains(ReadFlags::QUEUE_OVERFLOW) {
            // The kernel drops a file's pages by itself if it then finds another mtime or size.
            suspects.add_all(&mut table, Extent::Attributes);
        }
        let Some(&watched) = table.watched.get(&event.wd()) else { continue };
        let extent = if kind.intersects(WRITES) { Extent::Contents } else { Extent::Attributes };
        match event.file_name().map(|name| (watched, OsStr::from_bytes(name.to_bytes()).into())) {
            Some(place) if kind.intersects(NAMES) => suspects.add_name(&mut table, place),
            Some(place) => {
                let file = table.answer(&place).and_then(|answer| answer.holds);
                file.inspect(|&file| suspects.add_inode(file, extent));
            }
            None => suspects.add_inode(watched, extent),
        }
    }
    Ok(suspects)
}
