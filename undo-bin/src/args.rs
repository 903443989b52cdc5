//! The commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ColorChoice, Parser, Subcommand, ValueEnum};
use undo_fs::{Backend, Options, RecoveryMode};
use undo_rpc::{Side, Which};
use undo_serve::Metrics;

const EXIT_STATUS: &str = "Exit status: 0 done; 1 failed with nothing changed; 2 bad usage; 3 undo is still pending, or \
                           something was rescued; 4 the commit's outcome is unknown until recovery.";

/// Crash-safe transactions over ordinary files.
#[derive(Debug, Parser)]
#[command(name = "undo-bin", version, after_help = EXIT_STATUS)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) global: Global,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Args)]
pub(crate) struct Global {
    /// The directory to work in [default: the nearest one upward that has a store, else the top of the git work tree, else the current one]
    #[arg(long, global = true, value_name = "DIR", env = "UNDO_ROOT")]
    pub(crate) root: Option<PathBuf>,
    /// Where to put the store, if the root has none yet [default: under $XDG_STATE_HOME/undo if it can go there; else, and for the daemon, the root's .undo]
    #[arg(long, global = true, value_name = "DIR", env = "UNDO_STORE")]
    pub(crate) store: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Global {
    /// `options`, with what every command adds: the place that `--store` gives for a new store, and logging contents
    /// ahead, since this program holds no POSIX locks in the tree.
    pub(crate) fn placing(&self, options: Options) -> Options {
        let options = options.log_contents_ahead(true);
        match &self.store {
            Some(dir) => options.store_in(dir),
            None => options,
        }
    }
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Run a command as one transaction: keep its changes if it succeeds, else undo them
    Run(Run),
    /// Run an agent or a shell as it would run bare, and keep its changes in history
    Record(Record),
    /// End a recording's present entry, and label the next
    Mark {
        /// What `log` shows for the next entry [default: the recording's own label]
        label: Option<OsString>,
        /// Do nothing outside a recording, in place of marking all of the root's
        #[arg(long)]
        if_inside: bool,
    },
    /// Mark with the prompt in an agent's hook event, which is read from standard input
    Hook,
    /// Print what makes a shell or an agent set marks
    Init {
        /// The shell or the agent
        program: Marker,
    },
    /// Apply a plan as one transaction
    Apply {
        /// A JSON array or JSON Lines of operations; - for standard input
        plan: PathBuf,
        /// Hold the changes under this name, for `commit` or `rollback` to decide
        #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        hold: Option<String>,
        #[command(flatten)]
        keeping: Keeping,
    },
    /// List history, newest first
    Log {
        /// Only the entries that changed these paths, or what is beneath them
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// Only the newest N
        #[arg(short = 'n', long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Take back an entry of history; by default the newest that is in effect
    Undo {
        /// Take back this entry and all later ones
        #[arg(long, value_name = "@N", value_parser = entry, conflicts_with = "entry")]
        since: Option<u64>,
        #[command(flatten)]
        revert: Revert,
    },
    /// Bring back what an undo or a rollback took away; by default the newest
    Redo(Revert),
    /// Delete entries of history, and free their space
    Forget {
        /// The entries
        #[arg(value_name = "@N", value_parser = entry, required_unless_present = "all")]
        entries: Vec<u64>,
        /// Delete every entry; with --store, those of that store, also if its root is gone
        #[arg(long, conflicts_with = "entries")]
        all: bool,
    },
    /// Keep entries of history until they are unpinned or forgotten
    Pin {
        /// The entries
        #[arg(value_name = "@N", value_parser = entry, required = true)]
        entries: Vec<u64>,
    },
    /// Let entries of history expire again
    Unpin {
        /// The entries
        #[arg(value_name = "@N", value_parser = entry, required = true)]
        entries: Vec<u64>,
    },
    /// Show or set how much history is kept
    Retention(Retention),
    /// Show what a held transaction or an entry of history changed
    Diff {
        /// The name it is held under, or @N
        #[arg(required_unless_present = "since")]
        id: Option<OsString>,
        /// Show this entry and all later ones as one diff; then every other argument is a PATH
        #[arg(long, value_name = "@N", value_parser = entry)]
        since: Option<u64>,
        #[command(flatten)]
        review: Review,
    },
    /// Print a file as it is committed
    Cat {
        /// The file
        path: PathBuf,
        #[command(flatten)]
        state: WhichState,
    },
    /// List a directory as it is committed
    Ls {
        /// The directory
        #[arg(default_value = ".")]
        path: PathBuf,
        #[command(flatten)]
        state: WhichState,
    },
    /// Keep a held transaction's changes
    Commit {
        /// The name it is held under
        id: String,
    },
    /// Undo a held transaction's changes
    Rollback {
        /// The name it is held under
        id: String,
        /// List the changes that would be undone, and leave them held
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        mtimes: Mtimes,
    },
    /// Serve the root on a Unix socket until SIGTERM or SIGINT
    Daemon(Daemon),
    /// Serve the committed state at a directory, read-only, until SIGTERM or SIGINT
    Mount {
        /// An existing directory outside the root
        dir: PathBuf,
        /// Show the changes of the transaction that is held under this name, until it is decided
        #[arg(long, value_name = "ID")]
        held: Option<String>,
        /// Let other users read it, as far as each file's permissions allow
        #[arg(long)]
        allow_other: bool,
    },
    /// List, restore or delete what undo has put in .undo/rescued/
    Rescued {
        #[command(subcommand)]
        action: Option<Rescued>,
    },
    /// Show transactions, revert progress and the space that they hold
    Status,
    /// List the stores under $XDG_STATE_HOME/undo, each with its size and its root
    Stores,
    /// Recover, and wait until nothing is left to revert
    Recover,
    /// Give up on a revert that keeps failing; what is left of it goes to .undo/rescued/
    Abandon {
        /// The transaction's number, as `status` shows it
        xid: u64,
    },
    /// Set the store aside, also a damaged one, and leave the tree as it is; the next command makes a new store
    Detach,
    /// Print the log without changing anything, also when it is damaged
    Dump,
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Rescued {
    /// List the rescued files, each with the path that it came from; this is the default
    List {
        /// Also list what rollbacks have displaced, if history does not have it; it is kept for a day at most
        #[arg(long)]
        discarded: bool,
    },
    /// Copy a rescued or discarded file or directory back into the tree, as a transaction that `undo` can take back
    Restore {
        /// Its name as `rescued` lists it, such as 12/etc%app.conf
        name: PathBuf,
        /// Where to put it [default: where it came from]
        #[arg(long, value_name = "PATH")]
        to: Option<PathBuf>,
        /// Replace what is there, which is kept in history
        #[arg(long)]
        force: bool,
    },
    /// Delete rescued files for good
    Clear {
        /// Their names as `rescued` lists them, or the number of a transaction for all of its own
        #[arg(value_name = "NAME", required_unless_present = "all")]
        names: Vec<PathBuf>,
        /// Delete every one
        #[arg(long, conflicts_with = "names")]
        all: bool,
    },
}

// What `diff` shows, and how.
#[derive(Debug, Args)]
pub(crate) struct Review {
    /// Print a patch that `git apply` takes
    #[arg(long, conflicts_with = "json")]
    pub(crate) patch: bool,
    /// Put the bytes of binary files in the patch
    #[arg(long, requires = "patch")]
    pub(crate) binary: bool,
    /// Count the lines that each file has gained and lost
    #[arg(long)]
    pub(crate) stat: bool,
    /// Leave out what matches this line of a .gitignore in the root; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    #[command(flatten)]
    pub(crate) presentation: Presentation,
    /// Show only these paths, and what is beneath them
    #[arg(value_name = "PATH")]
    pub(crate) paths: Vec<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct Presentation {
    /// When to use colour; `auto` means on a terminal, unless NO_COLOR is set
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub(crate) color: ColorChoice,
    /// Do not start PAGER, or `less`, on a terminal
    #[arg(long)]
    pub(crate) no_pager: bool,
}

// The state of the tree that `cat` and `ls` read. Without a flag it is the committed one.
#[derive(Debug, Args)]
pub(crate) struct WhichState {
    /// Show it with the changes of the transaction that is held under this name
    #[arg(long, value_name = "ID")]
    pub(crate) held: Option<String>,
    /// Show it as it was before this entry of history
    #[arg(long, value_name = "@N", value_parser = entry, conflicts_with = "held")]
    pub(crate) before: Option<u64>,
}

impl WhichState {
    pub(crate) fn chosen(&self) -> Which {
        let held = self.held.clone().map_or(Which::Committed, Which::Held);
        self.before.map_or(held, |id| Which::Entry(id, Side::Before))
    }
}

/// The number in `@N`.
pub(crate) fn entry(text: &str) -> Result<u64, &'static str> {
    let number = text.strip_prefix('@').and_then(|number| number.parse().ok());
    number.ok_or("expected an entry as `log` shows it, such as @3; paths go after --")
}

// Whether a transaction is kept in history.
#[derive(Debug, Args)]
pub(crate) struct Keeping {
    /// Keep nothing in history, so that this cannot be undone or redone later
    #[arg(long)]
    no_history: bool,
    /// Whether to keep history
    #[arg(long, env = "UNDO_HISTORY", value_name = "on|off", default_value = "on", hide = true, action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    history: bool,
    /// What `log` shows for it [default: the command line]
    #[arg(long, value_name = "TEXT", conflicts_with = "no_history")]
    label: Option<String>,
}

impl Keeping {
    /// The label, if the transaction is kept. `words` are its command line.
    pub(crate) fn label(&self, words: &[impl AsRef<std::ffi::OsStr>]) -> Option<String> {
        (self.history && !self.no_history).then(|| self.label.clone().unwrap_or_else(|| command_line(words)))
    }
}

/// `words`, as a shell would take them.
pub(crate) fn command_line(words: &[impl AsRef<std::ffi::OsStr>]) -> String {
    shell_words::join(words.iter().map(|word| word.as_ref().to_string_lossy()))
}

// Which mtimes files get when their old bytes come back.
#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Mtimes {
    /// Give every file its old mtime back, although builds may then miss that its bytes have changed
    #[arg(long, env = "UNDO_KEEP_MTIMES", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) keep_mtimes: bool,
}

// What `undo` and `redo` take back, and how.
#[derive(Debug, Args)]
pub(crate) struct Revert {
    /// The entry, as `log` shows it
    #[arg(value_name = "@N", value_parser = entry)]
    pub(crate) entry: Option<u64>,
    /// Go on although paths have changed since; what is displaced is kept in history
    #[arg(long)]
    pub(crate) force: bool,
    /// Merge a text file that has been edited since, if those edits do not overlap the entry's
    #[arg(long)]
    pub(crate) merge: bool,
    /// Leave out what matches this line of a .gitignore in the root; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    /// Check, and list what would change
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) mtimes: Mtimes,
    /// Only these paths, and what is beneath them
    #[arg(value_name = "PATH", last = true)]
    pub(crate) paths: Vec<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct Retention {
    /// Keep an entry for so many days [default: 14]
    #[arg(long, value_name = "N")]
    pub(crate) days: Option<u64>,
    /// Keep so many entries [default: 1000, and any for its first day]
    #[arg(long, value_name = "N")]
    pub(crate) entries: Option<u64>,
    /// Keep so much in all, such as 500M [default: 2G, and any entry for its first day]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) bytes: Option<u64>,
}

const RUN_HELP: &str = "Only what lies beneath the root is undone. By default, changes outside it pass through, as does \
                        everything else that the command does: this is not a sandbox.\n\n\
                        Exit status: the command's; 128+N if signal N ended it; 126 or 127 if it cannot be executed or \
                        found; 125 if undo-bin itself failed, or the undo needs attention.";

#[derive(Debug, Args)]
#[command(after_help = RUN_HELP)]
pub(crate) struct Run {
    /// Hold a successful command's changes under this name, for `commit` or `rollback` to decide
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) hold: Option<String>,
    /// Run the command, list its changes, and undo them
    #[arg(long, conflicts_with = "hold")]
    pub(crate) dry_run: bool,
    /// What becomes of the changes if the command fails, or a signal stops the run; `hold` needs --hold
    #[arg(long, default_value = "rollback", conflicts_with = "dry_run", requires_if("hold", "hold"))]
    pub(crate) on_failure: OnFailure,
    /// Let changes to what matches this line of a .gitignore pass through, as .undoignore does; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    /// What becomes of the processes that a successful command leaves running
    #[arg(long, default_value = "wait")]
    pub(crate) leftovers: Leftovers,
    /// What becomes of changes outside the root [default: allow; a dry run refuses all but those to devices, caches
    /// and its own temporary files]
    #[arg(long)]
    pub(crate) outside: Option<Outside>,
    /// How long a change waits for another transaction, before it fails with EBUSY [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(crate) lock_timeout: Option<Duration>,
    /// Stop the command, and undo it, if its undo log would pass this size, such as 500M
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(crate) max_undo_bytes: Option<u64>,
    #[command(flatten)]
    pub(crate) keeping: Keeping,
    #[command(flatten)]
    pub(crate) mtimes: Mtimes,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

const RECORD_HELP: &str = "Nothing is refused or rolled back. Setuid programs such as sudo gain no rights inside, and \
                           io_uring and `undo-bin run` are not available.\n\n\
                           Exit status: the command's; 126 or 127 if it cannot be executed or found; 125 if it cannot \
                           be recorded, and was not run.";

#[derive(Debug, Args)]
#[command(after_help = RECORD_HELP)]
pub(crate) struct Record {
    /// What `log` shows for its entries until the first mark [default: the command line]
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,
    /// Record no changes to what matches this line of a .gitignore, as with .undoignore; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    /// Record nothing, and only make entries of what has been recorded. A recorder runs this
    #[arg(long, hide = true)]
    pub(crate) upkeep: bool,
    /// The program and its arguments [default: $SHELL]
    #[arg(trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Marker {
    Bash,
    Zsh,
    Fish,
    Claude,
    Codex,
    Gemini,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum OnFailure {
    /// Undo them
    Rollback,
    /// Hold them, for `commit` or `rollback` to decide
    Hold,
    /// Keep them
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Leftovers {
    /// End the transaction when they have ended
    Wait,
    /// Kill them
    Kill,
    /// Commit, and let them run on outside any transaction
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Outside {
    /// They pass through, and the summary names them
    Allow,
    /// They fail with EROFS, except to devices and in TMPDIR, else /tmp
    Refuse,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, such as 30 or 0.5")
}

/// As in `du` and `head`, K is 1,024.
fn size(text: &str) -> Result<u64, &'static str> {
    parse_size::Config::new().with_binary().parse_size(text).map_err(|_| "expected a size, such as 4096, 500M or 2G")
}

#[derive(Debug, Args)]
pub(crate) struct Daemon {
    /// Where to listen [default: DIR/.undo/socket]
    #[arg(long, value_name = "PATH", env = "UNDO_SOCKET")]
    pub(crate) socket: Option<PathBuf>,
    /// Where to serve Prometheus metrics, or `off` [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDR", env = "UNDO_METRICS")]
    pub(crate) metrics: Option<Metrics>,
    /// Serve the committed state at this directory too, read-only, so that any program can read it
    #[arg(long, value_name = "DIR", env = "UNDO_MOUNT")]
    pub(crate) mount: Option<PathBuf>,
    /// Let other users read that mount, as far as each file's permissions allow
    #[arg(long, env = "UNDO_ALLOW_OTHER", requires = "mount", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) allow_other: bool,
    /// Threads that revert in the background; 0 for none
    #[arg(long, value_name = "N", env = "UNDO_WORKERS", default_value_t = 2, value_parser = clap::value_parser!(u16).range(..=256))]
    workers: u16,
    /// A transaction with this much undo or more is reverted in the background; 0 always defers
    #[arg(long, value_name = "BYTES", env = "UNDO_INSTANT_ABORT_THRESHOLD", default_value_t = 65536)]
    instant_abort_threshold: u64,
    /// When to undo what a crash caught
    #[arg(long, env = "UNDO_RECOVERY", default_value = "deferred")]
    recovery: Recovery,
    /// How to flush the log and the files
    #[arg(long, env = "UNDO_IO", default_value = "auto")]
    io: Io,
    /// Refuse an operation that takes its transaction's undo past this size
    #[arg(long, value_name = "BYTES", env = "UNDO_MAX_UNDO_BYTES")]
    max_undo_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Recovery {
    /// After opening
    Deferred,
    /// Before opening, for programs that read the directory directly
    Blocking,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Io {
    /// io_uring where it is faster, if the kernel allows it
    Auto,
    /// io_uring, or fail
    Uring,
    /// pwrite and fdatasync
    Sync,
}

impl Daemon {
    pub(crate) fn options(&self) -> Options {
        Options::default()
            .workers(self.workers.into())
            .drain_on_close(false)
            .instant_abort_threshold(self.instant_abort_threshold)
            .max_undo_bytes(self.max_undo_bytes)
            .recovery(match self.recovery {
                Recovery::Deferred => RecoveryMode::Deferred,
                Recovery::Blocking => RecoveryMode::Blocking,
            })
            .backend(match self.io {
                Io::Auto => Backend::Auto,
                Io::Uring => Backend::Uring,
                Io::Sync => Backend::Sync,
            })
    }
}
