//! Has the linker put the functions that commands run side by side.
//!
//! The kernel maps code 64 KiB at a time. Scattered over the program, those functions have it map most of the code, which
//! takes about a sixth of the time of `run -- true`. A busy command, whose every call wakes the supervisor, gains
//! about 2 per cent. A function that `startup.ld` lacks costs only time.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=startup.ld");
    // The default linkers read such a script. Some that users choose, such as mold, do not.
    let flags = var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let has_chosen_linker = var("RUSTC_LINKER").is_ok() || flags.contains("link");
    if var("PROFILE").is_ok_and(|profile| profile == "release") && !has_chosen_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/startup.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
