//! 32 clients move amounts between files, with aborts and deadlocks.

use std::sync::Barrier;
use std::time::Duration;

use undo_rpc::{Client, ErrorKind, Op, Result};

use crate::support::Daemon;

const ACCOUNTS: usize = 6;
const CLIENTS: usize = 32;

fn lock(client: &mut Client, account: usize) -> Result<i64> {
    client.apply([Op::Lock { path: account.to_string().into() }])?;
    Ok(String::from_utf8(client.read(account.to_string(), 0, None)?.data.0).unwrap().trim().parse().unwrap())
}

fn transfer(
    client: &mut Client,
    rng: &mut fastrand::Rng,
    [from, to]: [usize; 2],
    between_locks: impl FnOnce(),
) -> Result<()> {
    let from_balance = lock(client, from)?;
    between_locks();
    let (to_balance, amount) = (lock(client, to)?, rng.i64(1..50));
    let text = |balance: i64| format!("{balance:12}").into_bytes();
    client.apply([
        Op::Put { path: from.to_string().into(), data: text(from_balance - amount), mode: None },
        Op::Write { path: to.to_string().into(), data: text(to_balance + amount), offset: Some(0) },
    ])
}

#[test]
fn the_total_holds_and_nothing_hangs() {
    let dir = tempfile::tempdir().unwrap();
    (0..ACCOUNTS).for_each(|account| std::fs::write(dir.path().join(account.to_string()), "1000").unwrap());
    let (_daemon, mut auditor) = Daemon::start(dir.path(), &[]);
    let (pair, everyone) = (Barrier::new(2), Barrier::new(CLIENTS));
    let work = |number: usize| {
        let (mut client, mut rng) =
            (Client::find(dir.path()).unwrap().unwrap(), fastrand::Rng::with_seed(number as u64));
        let mut attempt = |accounts, between_locks: &dyn Fn()| {
            client.begin_with(rng.bool().then_some(0), Some(Duration::from_secs(600))).unwrap();
            let outcome = transfer(&mut client, &mut rng, accounts, between_locks);
            if outcome.is_ok() && rng.u8(..3) > 0 { client.commit() } else { client.rollback(false).map(drop) }
                .unwrap();
            outcome.inspect_err(|error| assert_eq!(error.kind, ErrorKind::Deadlock, "{error}")).is_err()
        };
        // The first two force a deadlock. The others' come from taking locks in any order.
        let is_forced = number < 2 && attempt([number, 1 - number], &|| _ = pair.wait());
        everyone.wait();
        for round in 0..25 {
            let from = (number + round) % ACCOUNTS;
            attempt([from, (from + 1 + number * round % (ACCOUNTS - 1)) % ACCOUNTS], &|| {});
        }
        usize::from(is_forced)
    };
    let forced: usize = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|number| scope.spawn(move || work(number))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });
    auditor.drain().unwrap();
    let balance = |account: usize| {
        std::fs::read_to_string(dir.path().join(account.to_string())).unwrap().trim().parse::<i64>().unwrap()
    };
    assert_eq!((forced, (0..ACCOUNTS).map(balance).sum::<i64>()), (1, 6000));
    assert!((0..ACCOUNTS).any(|account| balance(account) != 1000));
}
