//! Commits a PostgreSQL row and a set of files atomically, with PostgreSQL as the coordinator.
//!
//! Usage: `publish DATABASE_URL ROOT [VERSION]`
//!
//! The files are prepared under a name, and the row commits together with a note of that name. So the database's
//! commit decides both. Each start first settles what an earlier crash left in doubt. With `STEP_BY_STEP` set it
//! waits for a line of input after each step, so that it can be killed there.

use anyhow::{Result, bail};
use postgres::{Client, NoTls};
use undo_fs::{Phase, Store};

const PREFIX: &str = "postgres:";

fn step(name: &str) -> Result<()> {
    println!("{name}");
    if std::env::var_os("STEP_BY_STEP").is_some() {
        std::io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn publish(database: &mut Client, store: &Store, version: &str) -> Result<()> {
    let mut row = database.transaction()?;
    row.execute("INSERT INTO site VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET version = $1", &[&version])?;
    let note = "INSERT INTO file_decisions VALUES ($1::text || gen_random_uuid(), true) RETURNING gid";
    let gid: String = row.query_one(note, &[&PREFIX])?.get(0);
    step("row changed")?;

    let mut files = store.begin();
    files.put("index.html", version)?;
    step("first file changed")?;
    files.put("style.css", version)?;
    step("second file changed")?;
    files.prepare(&gid)?;
    step("files prepared")?;

    // If this fails, it may have committed all the same. The files stay prepared for `settle` to find out.
    row.commit()?;
    step("row committed")?;
    store.commit_prepared(&gid)?;
    step("files committed")?;
    database.execute("DELETE FROM file_decisions WHERE gid = $1", &[&gid])?;
    step("note removed")
}

fn settle(database: &mut Client, store: &Store) -> Result<()> {
    let prepared = store.status().transactions.into_iter().filter(|txn| txn.phase == Phase::Prepared);
    for gid in prepared.filter_map(|txn| txn.gid).filter(|gid| gid.starts_with(PREFIX)) {
        // The insert waits for a commit that the server is still making, so the answer is final.
        database.execute("INSERT INTO file_decisions VALUES ($1, false) ON CONFLICT DO NOTHING", &[&gid])?;
        if database.query_one("SELECT committed FROM file_decisions WHERE gid = $1", &[&gid])?.get(0) {
            store.commit_prepared(&gid)?;
        } else {
            store.rollback_prepared(&gid, true)?;
        }
        database.execute("DELETE FROM file_decisions WHERE gid = $1", &[&gid])?;
    }
    Ok(store.drain()?)
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let ([url, root] | [url, root, _]) = &args[..] else { bail!("usage: publish DATABASE_URL ROOT [VERSION]") };
    let (mut database, store) = (Client::connect(url, NoTls)?, Store::open(root)?);
    database.batch_execute(
        "SET synchronous_commit = on;
         CREATE TABLE IF NOT EXISTS site (id integer PRIMARY KEY, version text NOT NULL);
         CREATE TABLE IF NOT EXISTS file_decisions (gid text PRIMARY KEY, committed boolean NOT NULL)",
    )?;
    settle(&mut database, &store)?;
    args.get(2).map_or(Ok(()), |version| publish(&mut database, &store, version))?;
    Ok(store.drain()?)
}
