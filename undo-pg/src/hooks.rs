//! What PostgreSQL calls as transactions end.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::{self, SubXactEvent, TransactionStmtKind, XactEvent};
use pgrx::{is_a, pg_guard};

use crate::session::{self, Session};

static NEXT_HOOK: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

pub(crate) fn install() {
    // SAFETY: the postmaster has one thread, and the functions live as long as the library, which is never unloaded.
    unsafe {
        pg_sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
        NEXT_HOOK.get_or_init(|| pg_sys::ProcessUtility_hook);
        pg_sys::ProcessUtility_hook = Some(on_utility);
    }
}

/// Deferred triggers have fired before the first two events. An error may still follow those, and brings an abort.
#[pg_guard]
extern "C-unwind" fn on_transaction(event: XactEvent::Type, _argument: *mut c_void) {
    match event {
        XactEvent::XACT_EVENT_PRE_COMMIT | XactEvent::XACT_EVENT_PRE_PREPARE => session::call(Session::prepare),
        XactEvent::XACT_EVENT_COMMIT => _ = session::try_with(|session| session.finish(true)),
        XactEvent::XACT_EVENT_ABORT => _ = session::try_with(|session| session.finish(false)),
        XactEvent::XACT_EVENT_PREPARE => _ = session::try_with(Session::let_go),
        _ => {}
    }
}

#[pg_guard]
extern "C-unwind" fn on_subtransaction(event: SubXactEvent::Type, own: u32, parent: u32, _argument: *mut c_void) {
    session::try_with(|session| match event {
        SubXactEvent::SUBXACT_EVENT_COMMIT_SUB => session.commit_subtransaction(own, parent),
        SubXactEvent::SUBXACT_EVENT_ABORT_SUB => session.abort_subtransaction(own),
        _ => {}
    });
}

/// `COMMIT PREPARED` and `ROLLBACK PREPARED` bring no event for the transaction that they end.
#[pg_guard]
#[allow(clippy::too_many_arguments, reason = "PostgreSQL's signature")]
unsafe extern "C-unwind" fn on_utility(
    plan: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    is_read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    const DECIDING: [TransactionStmtKind::Type; 2] =
        [TransactionStmtKind::TRANS_STMT_COMMIT_PREPARED, TransactionStmtKind::TRANS_STMT_ROLLBACK_PREPARED];
    // SAFETY: the plan is valid, its statement is cast only to the type that its tag names, and the arguments are passed on
    // as they came. The next hook's errors cross this frame only through the boundary.
    let decides = unsafe {
        let statement = (*plan).utilityStmt;
        let decides = is_a(statement, pg_sys::NodeTag::T_TransactionStmt)
            && DECIDING.contains(&(*statement.cast::<pg_sys::TransactionStmt>()).kind);
        match NEXT_HOOK.get().copied().flatten() {
            Some(next) => pg_sys::ffi::pg_guard_ffi_boundary(|| {
                next(plan, text, is_read_only, context, parameters, environment, receiver, completion);
            }),
            None => pg_sys::standard_ProcessUtility(
                plan,
                text,
                is_read_only,
                context,
                parameters,
                environment,
                receiver,
                completion,
            ),
        }
        decides
    };
    // The rows are decided, so the statement must not fail now.
    if decides {
        crate::backend::holding_interrupts(|| {
            if let Some(Err(error)) = session::try_with(Session::settle_if_served) {
                error.warn();
            }
        });
    }
}
