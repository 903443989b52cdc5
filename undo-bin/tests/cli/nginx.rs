//! nginx serves from the mount under load, while releases are committed, rolled back and killed halfway.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use undo_rpc::{Client, Op, RenameFlag};

use crate::mount::View;
use crate::support::{Daemon, wait_until};

const NGINX: &str = "/usr/sbin/nginx";
const PAGES: usize = 12;
const RELEASES: u64 = 24;
/// Each release stays until so many more responses have been checked.
const LOAD: u64 = 60;

/// It listens on a Unix socket in `dir`. Dropping it stops it.
struct Nginx(Child);

impl Nginx {
    fn start(dir: &Path, site: &str) -> Nginx {
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path tmp;")).concat();
        let socket = dir.join("http");
        let config = format!(
            "daemon off; pid pid; worker_processes 2; events {{}}
             http {{ access_log off; sendfile on; {temporary} server {{ listen unix:{}; root {site}; }} }}",
            socket.display()
        );
        std::fs::write(dir.join("nginx.conf"), config).unwrap();
        let nginx =
            Nginx(Command::new(NGINX).args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(dir).spawn().unwrap());
        wait_until(|| UnixStream::connect(&socket).ok());
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), rustix::process::Signal::TERM)
            .unwrap();
        self.0.wait().unwrap();
    }
}

/// From 16 bytes to 1 MiB, and of another length in each release.
fn page(release: u64, number: usize) -> String {
    format!("{release:07} {number:07}\n").repeat((1 << (number * 16 / (PAGES - 1))) + release as usize)
}

/// The status and the body.
fn get(socket: &Path, number: usize) -> (String, String) {
    let (mut stream, mut response) = (UnixStream::connect(socket).unwrap(), String::new());
    write!(stream, "GET /site/{number} HTTP/1.0\r\n\r\n").unwrap();
    let _cut_short = stream.read_to_string(&mut response);
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
    (head.split(' ').nth(1).unwrap_or_default().into(), body.into())
}

/// Replaces each page, or the whole directory.
fn release(number: u64, text: impl Fn(usize) -> String) -> Vec<Op> {
    let put = |dir: &str| {
        Vec::from_iter((0..PAGES).map(|n| Op::Put {
            path: format!("{dir}/{n}").into(),
            data: text(n).into(),
            mode: None,
        }))
    };
    if number % 2 == 1 {
        return put("site");
    }
    let swap = Op::Rename { from: "next".into(), to: "site".into(), flag: RenameFlag::Exchange };
    let make = ["site", "next"].map(|path| Op::Mkdir { path: path.into(), mode: None, parents: true });
    [make.into(), put("next"), vec![swap, Op::RemoveTree { path: "next".into() }]].concat()
}

/// Leaves a transaction open that has spoilt every page, in place and by replacing it.
fn spoil(client: &mut Client, number: u64) {
    let in_place = |n| {
        let path = || format!("site/{n}").into();
        [
            Op::Write { path: path(), data: b"uncommitted".repeat(500), offset: Some(3) },
            Op::Truncate { path: path(), length: 4000 },
            Op::Chmod { path: path(), mode: 0o600 },
        ]
    };
    client.begin_with(Some(0), None).unwrap();
    client.apply(Vec::from_iter((0..PAGES).flat_map(in_place))).unwrap();
    client.apply(release(number / 3, |_| "uncommitted".into())).unwrap();
}

fn view() -> Option<View> {
    if !undo_testing::has_program(NGINX) {
        undo_testing::skip("it needs nginx");
        return None;
    }
    View::new()
}

#[test]
fn no_response_holds_uncommitted_or_torn_content() {
    if let Some(view) = view() {
        assert_eq!(first_fault(&view, true), None);
    }
}

#[test]
fn the_same_checks_catch_an_nginx_that_serves_the_root_itself() {
    if let Some(view) = view() {
        let fault = first_fault(&view, false).unwrap();
        assert!(["uncommitted", "torn", "status"].iter().any(|word| fault.contains(word)), "{fault}");
    }
}

/// Publishes the releases, and returns what was wrong with the first wrong response.
fn first_fault(view: &View, serves_mount: bool) -> Option<String> {
    let [root, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    // The workers of root's nginx run as another user.
    let allow_other = rustix::process::geteuid().is_root().then_some("--allow-other");
    let flags = Vec::from_iter(["--mount", view.dir()].into_iter().chain(allow_other));
    std::fs::set_permissions(&root, std::fs::Permissions::from_mode(0o755)).unwrap();
    let (mut daemon, mut client) = Daemon::start(root.path(), &flags);
    client.apply(release(0, |n| page(0, n))).unwrap();
    let site = if serves_mount { view.dir() } else { root.path().to_str().unwrap() };
    let (_nginx, socket) = (Nginx::start(scratch.path(), site), scratch.path().join("http"));

    // `outages` is odd while the daemon is down.
    let [offered, committed, outages, checked] = [(); 4].map(|()| AtomicU64::new(0));
    let check = |number| {
        let (least, outages_before) = (committed.load(SeqCst), outages.load(SeqCst));
        let (status, body) = get(&socket, number);
        // With no daemon a request may fail, or be cut short.
        let is_excused = outages_before % 2 == 1 || outages.load(SeqCst) != outages_before;
        if is_excused && (status != "200" || body.len() < 7) {
            return None;
        } else if status != "200" {
            return Some(format!("status {status}: {:?}", std::fs::read_to_string(scratch.path().join("errors"))));
        }
        let Some(release) = body.get(..7).and_then(|text| text.parse().ok()) else {
            return Some(format!("uncommitted: {body:.99}"));
        };
        if !(least..=offered.load(SeqCst)).contains(&release) {
            return Some(format!("release {release} is stale or uncommitted after {least}"));
        }
        checked.fetch_add(1, SeqCst);
        let whole = page(release, number);
        let is_right = body == whole || is_excused && whole.starts_with(&body);
        (!is_right).then(|| format!("page {number} of release {release} is torn"))
    };
    let has_ended = std::sync::atomic::AtomicBool::new(false);
    let fault = std::thread::scope(|scope| {
        let readers = [0, 4, 8].map(|first| {
            let (check, has_ended) = (&check, &has_ended);
            scope.spawn(move || (first..).take_while(|_| !has_ended.load(SeqCst)).find_map(|n| check(n % PAGES)))
        });
        let publisher = scope.spawn(|| {
            let under_load = || {
                let enough = checked.load(SeqCst) + LOAD;
                wait_until(|| (checked.load(SeqCst) >= enough || has_ended.load(SeqCst)).then_some(()));
            };
            for number in (1..=RELEASES).take_while(|_| !has_ended.load(SeqCst)) {
                let offer = |client: &mut Client| {
                    client.begin().and_then(|_| client.apply(release(number, |n| page(number, n)))).unwrap();
                    offered.store(number, SeqCst);
                };
                spoil(&mut client, number);
                under_load();
                if number % 3 != 0 {
                    client.rollback(false).unwrap();
                }
                // The daemon dies with the spoilt pages in the root, or at some point of a commit.
                let dies_in_commit = number % 6 == 1;
                if number % 3 == 0 || dies_in_commit {
                    dies_in_commit.then(|| offer(&mut client));
                    outages.fetch_add(1, SeqCst);
                    std::thread::scope(|scope| {
                        scope.spawn(|| {
                            if dies_in_commit && client.commit().is_ok() {
                                committed.store(number, SeqCst);
                            }
                        });
                        std::thread::sleep(std::time::Duration::from_micros(number * number * 30));
                        daemon.0.kill().and_then(|()| daemon.0.wait()).unwrap();
                    });
                    (daemon, client) = Daemon::start(root.path(), &flags);
                    outages.fetch_add(1, SeqCst);
                }
                under_load();
                offer(&mut client);
                client.commit().unwrap();
                committed.store(number, SeqCst);
                // Every other release is overtaken at once by the next transaction.
                if number % 4 < 2 {
                    under_load();
                }
            }
        });
        while !publisher.is_finished() && !readers.iter().any(|reader| reader.is_finished()) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        has_ended.store(true, SeqCst);
        readers.into_iter().find_map(|reader| reader.join().unwrap())
    });
    assert!(fault.is_some() || checked.load(SeqCst) > 2 * RELEASES * LOAD);
    fault.or_else(|| (0..PAGES).find_map(check))
}
