//! Commands whose processes and threads race each other. Whoever wins, the rollback is exact and rescues nothing.
#![allow(clippy::unwrap_used, reason = "a test's helper fails its test")]
#![allow(unsafe_code, reason = "only a fork gives a process with one thread")]

mod common;

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;

use common::{Scene, program};
use fastrand::Rng;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};

/// The committed files `many/N/f`. A race shows only on one that has not been saved yet, so each round has its own.
const ROUNDS: usize = 150;

/// Runs `work` over and over in a new process.
fn fork(niceness: i32, mut work: impl FnMut()) -> Pid {
    // SAFETY: the test's other thread only waits for this one, and holds no lock.
    let child = unsafe { libc::fork() };
    if child == 0 {
        process::nice(niceness).unwrap();
        loop {
            work();
        }
    }
    Pid::from_raw(child).unwrap()
}

/// Runs `round` for each number while three processes do `work`.
fn race(seed: u64, work: impl Fn(&mut Rng), round: impl FnMut(usize)) {
    let work = &work;
    let workers = [0, 1, 2].map(|n| Rng::with_seed(3 * seed + n)).map(|mut rng| fork(19, move || work(&mut rng)));
    // The workers yield to these, and so are often held up within a call.
    let spinners = [(); 2].map(|()| fork(0, std::hint::spin_loop));
    (0..ROUNDS).for_each(round);
    for child in workers.into_iter().chain(spinners) {
        process::kill_process(child, Signal::KILL).unwrap();
        process::waitpid(Some(child), WaitOptions::empty()).unwrap();
    }
}

/// Runs `round` for each number while another thread does `work`.
fn race_a_thread(seed: u64, work: impl Fn(&mut Rng) + Sync, round: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        let (rounds, mut rng) = (scope.spawn(|| (0..ROUNDS).for_each(&round)), Rng::with_seed(seed));
        while !rounds.is_finished() {
            work(&mut rng);
        }
    });
}

fn pause() {
    std::thread::sleep(std::time::Duration::from_micros(100));
}

fn exchange(a: &str, b: &str) {
    let _may_lose = fs::renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE);
}

fn overwrite(dir: impl AsFd, path: &str) -> rustix::io::Result<()> {
    fs::openat(dir, path, OFlags::WRONLY | OFlags::TRUNC | OFlags::CREATE | OFlags::NONBLOCK, Mode::RWXU).map(drop)
}

/// Changes something in the directory whose path from `dir` is `within`.
fn change(rng: &mut Rng, dir: impl AsFd, within: &str) {
    let (old, new) = (format!("{within}/f"), format!("{within}/n{}", rng.u8(..4)));
    let _may_lose = match rng.u8(..9) {
        0 => overwrite(dir, &old),
        1 => overwrite(dir, &new),
        2 => fs::chmodat(dir, &old, Mode::RWXU, AtFlags::empty()),
        3 => fs::unlinkat(dir, rng.choice([&old, &new]).unwrap(), AtFlags::empty()),
        4 => fs::mkdirat(dir, &new, Mode::RWXU),
        5 => fs::unlinkat(dir, &new, AtFlags::REMOVEDIR),
        6 => fs::renameat(&dir, &new, &dir, &old),
        7 => fs::symlinkat("f", dir, &new),
        _ => fs::linkat(&dir, &old, &dir, &new, AtFlags::empty()),
    };
}

fn bind(rng: &mut Rng, within: &str) {
    let _may_lose = UnixListener::bind(format!("{within}/s{}", rng.u8(..3)));
}

fn roll_back_each_seed() {
    for seed in 0..std::env::var("UNDO_TEST_SEEDS").map_or(2, |count| count.parse().unwrap()) {
        let scene = Scene::new(seed);
        for dir in (0..ROUNDS).map(|n| scene.root.join(format!("many/{n}"))) {
            std::fs::create_dir_all(&dir).and_then(|()| std::fs::write(dir.join("f"), "committed")).unwrap();
        }
        scene.run(false);
    }
}

#[test]
fn an_open_of_something_else_races_a_rename_of_a_file() {
    program(|_, seed| {
        let outside = std::fs::canonicalize("../outside/o").unwrap();
        fs::symlink(if seed % 2 == 0 { &outside } else { std::path::Path::new("/dev/null") }, "x").unwrap();
        race(seed, |_| _ = overwrite(CWD, "x"), |n| (0..2).for_each(|_| exchange("x", &format!("many/{n}/f"))));
    });
    roll_back_each_seed();
}

#[test]
fn changes_outside_race_a_symlink_that_turns_into_the_root() {
    program(|_, seed| {
        fs::mkdir("../outside/dir", Mode::RWXU).and_then(|()| fs::symlink("dir", "../outside/way")).unwrap();
        let turn = |n| {
            fs::symlink(format!("../root/many/{n}"), format!("../outside/{n}")).unwrap();
            (0..2).for_each(|_| exchange("../outside/way", &format!("../outside/{n}")));
        };
        // The one that turns it has a single thread too, in every other seed.
        let mut numbers = 0..ROUNDS;
        let turner = (seed % 2 == 0).then(|| fork(0, || numbers.next().map_or_else(pause, turn)));
        let round = |n| match turner {
            Some(_) => {
                while fs::lstat(format!("../outside/{n}")).is_err() {
                    pause()
                }
            }
            None => turn(n),
        };
        race(seed, |rng| change(rng, CWD, "../outside/way"), round);
        turner.into_iter().for_each(|turner| process::kill_process(turner, Signal::KILL).unwrap());
    });
    roll_back_each_seed();
}

#[test]
fn calls_race_a_change_of_the_working_directory() {
    program(|_, seed| {
        let [root, outside] = [".", "../outside"].map(|dir| File::open(dir).unwrap());
        let visit = |n| {
            process::fchdir(fs::openat(&root, format!("many/{n}"), OFlags::RDONLY, Mode::empty()).unwrap()).unwrap();
            pause();
            process::fchdir(&outside).unwrap();
            pause();
        };
        race_a_thread(seed, |rng| if rng.u8(..4) == 0 { bind(rng, ".") } else { change(rng, CWD, ".") }, visit);
    });
    roll_back_each_seed();
}

#[test]
fn calls_race_the_replacement_of_their_descriptor() {
    program(|_, seed| {
        let harmless = [File::create("made").unwrap(), File::open("../outside").unwrap()];
        let numbers = harmless.each_ref().map(|file| OwnedFd::from(file.try_clone().unwrap()));
        let replace = |index: usize, by: &File| {
            // SAFETY: both descriptors stay open.
            assert!(unsafe { libc::dup2(by.as_raw_fd(), numbers[index].as_raw_fd()) } >= 0);
        };
        let visit = |n| {
            replace(0, &File::open(format!("many/{n}/f")).unwrap());
            replace(1, &File::open(format!("many/{n}")).unwrap());
            pause();
            (0..2).for_each(|index| replace(index, &harmless[index]));
            pause();
        };
        let work = |rng: &mut Rng| {
            if rng.bool() { _ = fs::fchmod(&numbers[0], Mode::RWXU) } else { change(rng, &numbers[1], ".") }
        };
        race_a_thread(seed, work, visit);
    });
    roll_back_each_seed();
}

#[test]
fn binds_race_each_other_and_changes_of_their_names() {
    program(|_, seed| {
        let mut rng = Rng::with_seed(!seed);
        let disturb = |n| {
            let name = format!("d/s{}", rng.u8(..3));
            let _may_lose = match rng.u8(..4) {
                0 => fs::rename(&name, format!("many/{n}/f")),
                1 => fs::unlink(&name).and_then(|()| fs::mknodat(CWD, &name, FileType::Fifo, Mode::RWXU, 0)),
                2 => fs::renameat_with(CWD, "d", CWD, format!("many/{n}"), RenameFlags::EXCHANGE),
                _ => fs::unlink(&name),
            };
        };
        race(seed, |rng| bind(rng, "d"), disturb);
    });
    roll_back_each_seed();
}
