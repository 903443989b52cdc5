//! Append-only and immutable files and directories: a change is undone, or refused before it is made.

/// Runs `script` in a root on each filesystem. `settled` checks that the tree is as it was, with no undo pending.
#[track_caller]
fn check(script: &str) {
    for (size, mkfs) in [("50M", "mkfs.ext4 -q -I 256"), ("300M", "mkfs.xfs -q")] {
        crate::check(&format!(
            r#"truncate -s {size} image; needs {mkfs} image; mkdir disk; needs mount -o loop image disk
            export XDG_STATE_HOME=$TOP/disk/state; mkdir -p disk/app/dir/sub; cd disk/app
            for file in f other dir/f; do echo old > $file; done; head -c 2M /dev/urandom > big
            look() {{ find . -path ./.undo -prune -o -type d -printf '%p %m\n' -o -printf '%p %m %n %T@ ' -exec cksum {{}} \; | sort; }}
            before=$(look); settled() {{ same "$(look)" "$before"; exits 0 undo-bin recover; }}
            plan() {{ echo "$1" | undo-bin apply -; }}
            {script}"#
        ));
    }
}

#[test]
fn what_the_kernel_allows_of_an_append_only_object_is_refused_by_name() {
    check(
        r#"needs chattr +a f big dir
        for change in 'echo new >> f' 'echo new >> big' 'touch f' 'touch dir' 'touch dir/new' 'mkdir dir/new' \
            'ln -s f dir/new' 'ln other dir/new' 'mv other dir' 'mkfifo dir/new' 'echo new > ../in; mv ../in dir'; do
            refused "is append-only" run "$change"; settled
        done
        refused "is append-only" plan '{"op": "put", "path": "dir/new", "data": ""}'
        refused "is append-only" plan '{"op": "mkdir", "path": "dir/new/deep", "parents": true}'; settled
        undo-bin run --exclude /f -- sh -c 'echo new >> f'; same "$(xargs < f)" "old new""#,
    );
}

#[test]
fn what_the_kernel_refuses_fails_alike_and_leaves_nothing_to_undo() {
    check(
        r#"for flag in a i; do
            needs chattr +$flag f dir
            for change in 'chmod 0 f' 'chmod 0 dir' 'chown 1 f' 'rm f' 'mv f g' 'mv other f' 'ln f g' 'mv dir e' \
                'rm dir/f' 'mv dir/f g' 'rmdir dir/sub' 'mv other dir/f'; do
                exits 9 run "touch new; $change || exit 9"; has "$said" "not permitted"; settled
            done
            for op in put write; do refused "not permitted" plan '{"op": "'$op'", "path": "f", "data": "new"}'; done
            refused "not permitted" plan '{"op": "remove_tree", "path": "dir"}'; settled
            [ $flag = a ] || { exits 9 run 'touch f || echo new >> f || touch dir/new || exit 9'; settled; }
            chattr -$flag f dir
        done"#,
    );
}

#[test]
fn changes_beneath_and_around_a_protected_directory_are_undone() {
    check(
        r#"needs chattr +i dir; change='echo new > dir/f; touch dir/sub/new'
        aborted run "$change; exit 9"; settled
        run "$change"; undo-bin undo --keep-mtimes; settled
        chattr -i dir; chattr +i dir/f
        plan '{"op": "remove_tree", "path": "dir"}'; undo-bin undo; settled
        echo '{"op": "remove_tree", "path": "dir"}' > ../plan; exits 3 undo-bin apply --no-history ../plan
        same "$(cat .undo/rescued/*/dir/f)" old; exits 0 undo-bin recover"#,
    );
}

#[test]
fn an_append_only_root_works_beneath_its_top() {
    check(
        r#"needs chattr +a .; same "$(undo-bin run -- true 2>&1)" "undo-bin: committed: no changes"
        refused "is append-only" run 'touch new'; aborted run 'rm -r dir/*; exit 9'; settled"#,
    );
}
