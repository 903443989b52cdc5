//! `init`: what makes a shell mark each command line, or an agent each prompt.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::json;

use crate::args::Marker;
use crate::exit;
use crate::output::note;

/// Bash gives a hook the line only through its history, which leaves out repeated lines and those that start with a
/// space. `PS0` is expanded once a line has been read, and before it is run.
const BASH: &str = r#"if [[ -n ${UNDO_RECORDING-} && ${PS0-} != *__undo_mark* ]]; then
    __undo_prompt() {
        local status=$?
        __undo_last=$(HISTTIMEFORMAT= builtin history 1)
        return $status
    }
    __undo_mark() {
        local line=$(HISTTIMEFORMAT= builtin history 1)
        [[ $line != "${__undo_last-}" && $line =~ ^\ *[0-9]+.\ (.*) ]] && line=${BASH_REMATCH[1]} || line='a repeated or unlisted line'
        PROGRAM mark --if-inside -- "${line:0:1024}"
    }
    PS0='$(__undo_mark)'${PS0-}
    PROMPT_COMMAND=${PROMPT_COMMAND-}$'\n__undo_prompt'
fi
"#;

const ZSH: &str = r#"if [[ -n ${UNDO_RECORDING-} ]]; then
    __undo_mark() {
        local line=${1:-$3}
        [[ $line == ' '* && -o hist_ignore_space ]] && line='an unlisted line'
        PROGRAM mark --if-inside -- "${line:0:1024}"
    }
    autoload -Uz add-zsh-hook
    add-zsh-hook preexec __undo_mark
fi
"#;

const FISH: &str = r#"if set -q UNDO_RECORDING
    function __undo_mark --on-event fish_preexec -a line
        string match -q -- ' *' $line; and set line 'an unlisted line'
        PROGRAM mark --if-inside -- (string sub --length 1024 -- $line | string collect)
    end
end
"#;

pub(crate) fn init(marker: Marker) -> Result<u8> {
    let program = std::env::current_exe().context("cannot find this program")?;
    let program = program.to_str().with_context(|| format!("the path of this program, {program:?}, is not UTF-8"))?;
    let quoted = shell_words::quote(program);
    let agent = |event: &str, place: &str| {
        note(format_args!("add this to the hooks in {place}"));
        let handler = json!({"type": "command", "command": format!("{quoted} hook")});
        format!("{:#}\n", json!({"hooks": {event: [{"hooks": [handler]}]}}))
    };
    let text = match marker {
        Marker::Bash => BASH.replace("PROGRAM", &quoted),
        Marker::Zsh => ZSH.replace("PROGRAM", &quoted),
        Marker::Fish => FISH.replace("PROGRAM", &format!("'{}'", program.replace('\\', r"\\").replace('\'', r"\'"))),
        Marker::Claude => agent("UserPromptSubmit", "~/.claude/settings.json, or a project's .claude/settings.json"),
        Marker::Codex => {
            agent("UserPromptSubmit", "~/.codex/hooks.json, or a project's .codex/hooks.json, and trust it with /hooks")
        }
        Marker::Gemini => agent("BeforeAgent", "~/.gemini/settings.json, or a project's .gemini/settings.json"),
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(exit::DONE)
}
