//! Marks, hooks, and the shells that set them.

use super::{check, path};
use crate::site::Site;
use crate::terminal::Terminal;

#[test]
fn a_mark_from_beside_reaches_every_recording_and_fails_if_there_is_none() {
    check(
        r#"refused "nothing is recording" undo-bin mark x; undo-bin mark --if-inside x; same "$(ls -A)" ""
        beside 'touch a'; undo-bin mark --if-inside no; undo-bin mark second; go_on 'touch b'; undo-bin log; go_on 'touch c'
        go_on 'undo-bin mark; touch d; undo-bin record --label nested -- touch e'; finish
        same "$(labels)" "beside|second|second|beside|nested"; refused "nothing is recording" undo-bin mark"#,
    );
}

#[test]
fn a_hook_says_nothing_and_succeeds_whatever_it_is_given() {
    check(
        r#"cat > ../hook <<'END'
            same "$(printf '%s' "$1" | undo-bin hook 2>&1; echo $?)" 0; touch $2
END
        export -f same; bash -e ../hook '{"prompt": "unheard"}' 0; same "$(undo-bin hook < <(sleep 5); echo $?)" 0
        undo-bin record --label own -- bash -ec 'hook() { bash -e ../hook "$@"; }
            hook "{\"prompt\": \" a\u001b[2Jb\u0000 \n\", \"cwd\": \"/\"}" 1; hook "{\"prompt\": \"half \ud83d\"}" 2
            hook "{\"prompt\": 7" 3; hook "" 4; hook "{\"prompt\": \"$(printf "é%.0s" $(seq 3000))\"}" 5'
        has "$(labels)" 'a\u001b[2Jb |half '; has "$(labels)" '|own|own|éé'; same "$(labels | sed 's/.*|//' | wc -c)" 1025
        same "$(undo-bin log | grep -c $'\e')" 0"#,
    );
}

#[test]
fn a_prompt_goes_with_its_entry() {
    check(
        r#"beside 'echo "{\"prompt\": \"SEC\"\"RET\"}" | sed s/\"\"// | undo-bin hook; touch f; undo-bin mark other'
        same "$(labels)" SECRET; undo-bin forget @1; exits 1 grep -r SECRET ../state; finish"#,
    );
}

#[test]
fn each_agent_gets_settings_that_call_the_hook() {
    let site = Site::new();
    for (agent, event) in [("claude", "UserPromptSubmit"), ("codex", "UserPromptSubmit"), ("gemini", "BeforeAgent")] {
        let (status, settings, said) = site.call(&["init", agent]);
        let settings: serde_json::Value = serde_json::from_str(&settings).unwrap();
        let handler = &settings["hooks"][event][0]["hooks"][0];
        assert!(status == 0 && handler["type"] == "command" && said.contains(&format!("~/.{agent}/")), "{settings}");
        assert_eq!(site.bare(handler["command"].as_str().unwrap()), "");
    }
}

#[test]
fn each_command_line_of_a_shell_is_an_entry() {
    let shells = [
        ("bash", ".bashrc", r#"PS1='ready> '; eval "$(undo-bin init bash)""#),
        ("zsh", ".zshrc", r#"PS1='ready> '; unsetopt zle; eval "$(undo-bin init zsh)""#),
        ("fish", ".config/fish/config.fish", "function fish_prompt; echo 'ready> '; end; undo-bin init fish | source"),
    ];
    for (shell, file, lines) in shells.into_iter().filter(|(shell, ..)| undo_testing::has_program(shell)) {
        let site = Site::new();
        let home = site.dir.path().join("home");
        std::fs::create_dir_all(home.join(".config/fish")).unwrap();
        // With this directory, fish starts no job to generate completions.
        std::fs::create_dir_all(home.join(".local/share/fish/generated_completions")).unwrap();
        std::fs::write(home.join(file), lines).unwrap();
        let (home, shell) = (format!("HOME={}", home.display()), format!("SHELL={shell}"));
        let words =
            ["env", "-u", "XDG_CONFIG_HOME", "-u", "XDG_DATA_HOME", &path(), &home, &shell, "undo-bin", "record"];
        let mut terminal = Terminal::start(site.command("env"), &words);
        terminal.enter("", "ready> ");
        let typed = ["rm conf; expr 20 + 22", "false; expr 20 + 23", "echo '- $x' > log; expr 20 + 24"];
        for (line, answer) in typed.iter().zip(["42", "43", "44"]) {
            terminal.enter(&format!("{line}\n"), &format!("{answer}\r\n"));
            terminal.enter("", "ready> ");
        }
        terminal.enter("undo-bin undo @1\n", "1 added");
        terminal.enter("", "ready> ");
        terminal.enter("exit 5\n", "exit 5");
        assert_eq!((terminal.status(), site.read("conf")), (5, "old\n".into()), "{shell}");
        let log: serde_json::Value = serde_json::from_str(&site.call(&["log", "--json"]).1).unwrap();
        assert_eq!([&log["entries"][2]["label"], &log["entries"][1]["label"]], [typed[0], typed[2]], "{shell}");
    }
}

#[test]
fn many_waiting_stretches_become_entries_with_no_reader_and_keep_few_descriptors_open() {
    check(
        r#"touch f; most=$(record 'for i in $(seq 80); do echo $i > f; undo-bin mark $i; ls /proc/$PPID/fd | wc -l; done' | sort -n | tail -1)
        test $most -lt 110; spool=$(echo "$(dirname "$(realpath .undo/log)")"/history*/recorded)
        same "$(ls $spool | grep -c ended)" 80
        record "while ls $spool | grep -q ended; do sleep 0.05; done"; same "$(undo-bin log --json | grep -o '"label"' | wc -l)" 80"#,
    );
}
