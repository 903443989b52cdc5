//! How to write a [`ResourceManager`]. This module has no code.
//!
//! The first three parts are all that most resources need. Each later one answers a single further need.
//!
//! # 1. Keys, images and restore
//!
//! A *key* names the unit that is locked and restored, in up to [`MAX_KEY`] bytes. Its *image* is what it held, in up
//! to [`MAX_IMAGE`] bytes. The engine looks inside neither. If keys come and go, "absent" needs an image too.
//!
//! [`ResourceManager::restore`] makes a key hold an image, and notes that in a [`ResourceManager::Dirty`].
//! [`ResourceManager::sync`] makes what a `Dirty` notes durable. `undo_recovery::open` then gives an [`Engine`], and
//! `undo_worker::Pool` reverts in the background.
//!
//! Uncommitted changes may reach the disk at any time. Recovery restores only the keys that were saved, so a torn write
//! must not damage any other key, or the structure that holds them.
//!
//! # 2. Writing
//!
//! 1. In [`Transaction::plan`], call [`Plan::save`] for each key that will change. Change nothing, and pass every error
//!    on: if a key belongs to another transaction, the engine waits or restores it, and runs the closure again.
//! 2. In [`Transaction::apply`], change those keys and no others, and note them in the `Dirty`.
//!
//! Other transactions run between the two steps, so `apply` can rely only on keys that the plan saved or
//! [locked](Plan::lock). One pair can cover many keys, with one flush. Keep it under about 1 MiB of images
//! ([`Plan::logged_bytes`]), because checkpoints fall between pairs.
//!
//! # 3. Reading a key
//!
//! In [`Engine::read`] or [`Transaction::read`], ask [`View::before_image`] first. If it gives an image, that is the
//! committed value. If not, the live data is right. Isolation is read committed: one call sees one state, and the
//! next may see later commits.
//!
//! # 4. Reading a range
//!
//! The live data alone is wrong for a range: it has keys that others have added, and lacks keys that they have
//! removed. The index is sorted by the bytes of its keys, so encode keys in the order that ranges need. Then, within
//! one read:
//!
//! 1. Take the range from the live data.
//! 2. [`View::scan`] the same range for keys whose [`Owner`] is not [`View::xid`], and [`Owner::has_changed_it`].
//!    The scan has no upper bound, so stop at the first key past the range.
//! 3. For each, put [`View::image`] in the place of the live value. That may add or remove the key.
//!
//! A write to a range must likewise save the keys that the scan finds, and not only the live ones. There are no gap
//! locks: to keep others from adding to a range, have every writer [lock](Plan::lock) a key that stands for it.
//!
//! # 5. Freeing things late
//!
//! What undo may need must outlive the transaction. Set a large thing aside instead of copying it into an image, call
//! [`Plan::needs_clean_up`] before saving its key, and free it in [`ResourceManager::purge`]. If another transaction's
//! undo may need it too, call [`Plan::defer_purge_until`].
//!
//! # 6. System actions
//!
//! A *system action* is a temporary change that belongs to no transaction, such as lifting a permission to get past
//! it. Log it with [`View::begin_system_action`] before making it. The engine calls
//! [`ResourceManager::undo_system_action`] before anyone else gets a view, even after a crash.
//!
//! # 7. Changes made by another process
//!
//! Save the keys and flush them with an empty [`Transaction::apply`] before the process may touch them. Call
//! [`Transaction::heartbeat`] while it works, and note its changes in the `Dirty` of a later `apply`, before the
//! commit. [`ResourceManager::is_in_use`] keeps undo from starting under it. [`Undo::unattended`] helps `restore` to
//! tell the transaction's changes from later ones that were made behind the engine's back.
//!
//! [`Plan::log_ahead`] can spare such changes their flushes, if recovery can find them by comparing.
//!
//! # 8. When undo is slow, or fails
//!
//! | trouble                          | remedy                                                                    |
//! |----------------------------------|---------------------------------------------------------------------------|
//! | one restore takes long           | [`View::defer`], then [`ResourceManager::run_deferred`]                   |
//! | the disk is full                 | [`ResourceManager::make_room`], then [`ResourceManager::reclaim`]         |
//! | it is still full                 | [`ResourceManager::make_room_at_a_cost`]                                  |
//! | a restore fails for now          | none: reads stay right, and the workers try again                         |
//! | a restore can never succeed      | the user's [`Engine::abandon`], which calls [`ResourceManager::salvage`]  |
//!
//! # What may run at once
//!
//! | code                                                     | the engine's latch  | so it runs beside         |
//! |----------------------------------------------------------|---------------------|---------------------------|
//! | the closure of a `read`                                  | shared              | reads, and the last row   |
//! | the closures of `plan` and `apply`                       | exclusive           | the last row              |
//! | `restore`, `reclaim`, `salvage`, `undo_system_action`    | exclusive           | the last row              |
//! | `sync`, `purge`, `run_deferred`, `salvage_rest`          | not held            | anything, itself included |
//!
//! `is_in_use`, `make_room`, `is_out_of_space` and `now` may be called at any time. The latch is not reentrant, so
//! all of this code must reach the engine only through the [`View`] or [`Plan`] that it is given.

#[cfg(doc)]
use crate::{Engine, MAX_IMAGE, MAX_KEY, Owner, Plan, ResourceManager, Transaction, Undo, View};
