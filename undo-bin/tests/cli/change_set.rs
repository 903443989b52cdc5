//! A transaction's diff reads the same while it is held, once it has ended, and after later edits.

use crate::support::check;

#[test]
fn every_form_of_diff_is_the_same_held_committed_and_rolled_back() {
    for decision in ["commit", "rollback"] {
        check(&format!(
            r#"mkdir -p moved/sub gone/sub empty; for name in moved/sub/a moved/b gone/sub/c edited replaced mode type; do seq 20 > $name; done
            ln -s edited link; head -c 300 /dev/urandom > binary; echo tree > whole
            undo-bin run --hold h -- sh -ec 'mv moved there; echo 21 >> there/b; rm -r gone empty whole; echo 21 >> edited
                sed -i s/7/seven/ replaced; chmod 700 mode; rm type; mkdir type; echo new > type/f; ln -sf mode link; echo >> binary'
            forms() {{ undo-bin diff $1; undo-bin diff --stat $1; undo-bin diff --patch --binary $1; undo-bin diff --patch $1 -- there/b; }}
            forms h > ../held; has "$(cat ../held)" +seven
            undo-bin {decision} h; forms @1 | diff ../held -
            echo later | tee -a edited replaced binary; forms @1 | diff ../held -"#
        ));
    }
}
