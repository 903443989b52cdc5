//! No entry goes before its age without a word, and a pinned one never goes. Tests that need a clock are in `undo-sim`.

use crate::support::check_served;

#[track_caller]
fn check(script: &str) {
    check_served(script, false);
    check_served(script, true);
}

#[test]
fn an_early_expiry_is_named_once_by_its_command_and_then_by_status() {
    check(
        r#"run 'touch a'; run 'touch b'; run 'touch c'
        exits 0 undo-bin retention --entries 2; has "$said" "expired @1 early, by the limit on entries"
        exits 0 undo-bin run -- touch d; has "$said" "expired @2 early"
        exits 0 undo-bin undo; has "$said" "expired @3 early"
        echo '{"op": "put", "path": "e", "data": ""}' > ../plan
        exits 0 undo-bin apply ../plan; has "$said" "expired @4 early"
        exits 1 undo-bin run -- sh -c 'touch f; exit 1'; has "$said" "expired @5 early"
        same "$(undo-bin log 2>&1 | grep -c expired)" 0
        exits 0 undo-bin retention --bytes 1; has "$said" "expired @6 early, by the limit on size"
        has "$(undo-bin status)" "expired   @1 to @5 early, by the limit on entries"
        has "$(undo-bin status --json)" '"cause":"bytes"'"#,
    );
}

#[test]
fn the_decision_of_a_held_transaction_names_what_it_costs() {
    check(
        r#"run 'touch a'; undo-bin retention --entries 1
        undo-bin run --hold h -- touch b; exits 0 undo-bin commit h; has "$said" "expired @1 early"
        undo-bin run --hold h -- touch c; exits 0 undo-bin rollback h; has "$said" "expired @2 early""#,
    );
}

#[test]
fn what_is_forgotten_or_has_had_its_days_is_no_early_expiry() {
    check(
        r#"run 'touch a'; run 'touch b'; undo-bin forget @1; undo-bin retention --days 0
        same "$(entries)" ""; same "$(undo-bin status | grep -c expired)" 0"#,
    );
}

#[test]
fn a_limit_spares_an_entry_while_it_is_undone_part_by_part() {
    check(
        r#"touch a b c; undo-bin retention --entries 1 --bytes 1; run 'rm a b c'
        undo-bin undo -- a; same "$(entries)" "@2 @1"
        undo-bin undo -- b; same "$(entries)" "@3 @1"
        undo-bin undo; same "$(ls | xargs)" "a b c""#,
    );
}

#[test]
fn a_pin_outlasts_every_limit_until_it_is_lifted_or_forgotten() {
    check(
        r#"echo secret > a; run 'rm a'; run 'touch b'; run 'touch c'
        refused "no entry @9" undo-bin pin @3 @9
        undo-bin pin @1 @2; undo-bin retention --days 0 --entries 0 --bytes 1; same "$(entries)" "@2 @1"
        same "$(undo-bin log | grep -c '; pinned$') $(undo-bin cat --before @1 a)" "2 secret"
        undo-bin unpin @2; same "$(entries)" "@1"
        undo-bin forget @1; run 'touch d'; same "$(entries)" """#,
    );
}

#[test]
fn a_pinned_entry_keeps_the_undos_and_redos_that_hold_its_files() {
    check(
        r#"echo secret > a; run 'rm a'; undo-bin pin @1; undo-bin retention --entries 1
        undo-bin undo; undo-bin redo; run 'touch b'; run 'touch c'; undo-bin retention --days 0
        same "$(entries)" "@3 @2 @1"; undo-bin undo @1; same "$(cat a)" secret
        undo-bin forget @1; same "$(entries)" """#,
    );
}
