//! Counts upward in every record of a table, one transaction for each step, until it is killed.
//!
//! Usage: `count DIR RECORDS`

use anyhow::{Result, bail};
use undo_examples::records::{Records, get, set};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [dir, count] = &args[..] else { bail!("usage: count DIR RECORDS") };
    let count = count.parse()?;
    let engine = Records::open(dir.as_ref(), count)?;
    let _workers = undo_worker::Pool::start(&engine, 1)?;
    loop {
        let mut txn = engine.begin();
        let next = txn.read(|view| get(view, 0))?[0].wrapping_add(1);
        for start in (0..count).step_by(5000) {
            set(&mut txn, &(start..count.min(start + 5000)).map(|number| (number, [next; 64])).collect::<Vec<_>>())?;
            println!("changed");
        }
        txn.commit()?;
        println!("committed {next}");
    }
}
