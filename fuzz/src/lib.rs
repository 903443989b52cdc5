//! Catches allocations that are out of proportion to the input.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watcher;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Watcher {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had it from the system allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watcher = Watcher;

/// Panics if `work` allocates more than `limit` bytes at once.
pub fn within(limit: usize, work: impl FnOnce()) {
    LARGEST.store(0, Relaxed);
    work();
    let largest = LARGEST.load(Relaxed);
    assert!(largest <= limit, "{largest} bytes were allocated at once");
}
