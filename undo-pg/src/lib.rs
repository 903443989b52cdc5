//! The PostgreSQL extension `undo`: files in the database's own transactions. docs/postgresql.md is its manual.
//!
//! Each backend is a client of the protocol, and a background `worker` serves the root. PostgreSQL's commit record
//! decides both rows and files, and three rules keep it so:
//!
//! - **P1.** Before that record, the files are prepared under a `name` that holds the transaction's id. The id is in the
//!   flushed WAL by then, so no crash hands it to another transaction.
//! - **P2.** That record is flushed before anyone can see it, and the files are committed only after it.
//! - **P3.** Whoever uses the files first decides the prepared transactions whose ids have ended (`settle`). So nobody
//!   sees a row without its file, whatever became of the backend that wrote it.
//!
//! | module | job |
//! |---|---|
//! | `changes`, `reads` | The SQL functions. `sql/` declares them, and `values` converts their arguments |
//! | `hooks` | What PostgreSQL calls when a transaction or a subtransaction ends |
//! | `session` | A backend's transaction over files. `savepoints` maps subtransactions to it |
//! | `link` | Connections to the store, whose waits can be cancelled |
//! | `name`, `starts`, `settle` | Deciding a prepared transaction by its name |
//! | `backend` | The calls into PostgreSQL that need `unsafe` |

mod backend;
mod changes;
mod error;
mod hooks;
mod link;
mod name;
mod reads;
mod savepoints;
mod service;
mod session;
mod settings;
mod settle;
mod starts;
mod values;
mod worker;

use pgrx::pg_guard;

pgrx::pg_module_magic!();

/// PostgreSQL calls this when it loads the library.
#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    // Loaded in any other way, it has no root, and each function says so.
    if backend::is_preloading() {
        settings::define();
        hooks::install();
        worker::register();
    }
}
