//! The manual's `console` examples print what it says that they do.
//!
//! `UNDO_BIN` names another build to try, and `UNDO_MANUAL` another checkout to take the manual from.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::path::{Path, PathBuf};
use std::process::Command;

/// Runs the page's examples in one shell, in an empty directory. Returns how many commands they have.
fn try_page(page: &Path) -> usize {
    let text = std::fs::read_to_string(page).unwrap();
    let has_socat = undo_testing::has_program("socat");
    let blocks = text.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (runnable, left_out): (Vec<&str>, Vec<&str>) = blocks.partition(|block| has_socat || !block.contains("socat"));
    if !left_out.is_empty() {
        undo_testing::skip(format_args!(
            "the examples with socat in {:?} need that program",
            page.file_name().unwrap()
        ));
    }
    let transcript = runnable.concat();
    let commands: Vec<&str> = transcript.lines().filter_map(|line| line.strip_prefix("$ ")).collect();
    let script = commands.iter().enumerate().map(|(i, command)| format!("printf '$ %s\\n' \"${{{i}}}\"\n{command}\n"));

    let program = std::env::var_os("UNDO_BIN").map_or(env!("CARGO_BIN_EXE_undo-bin").into(), PathBuf::from);
    let path = format!("{}:{}", program.parent().unwrap().display(), std::env::var("PATH").unwrap());
    let (dir, script) = (tempfile::tempdir().unwrap(), format!("exec 2>&1\n{}", script.collect::<String>()));
    let output = Command::new("sh")
        .env("XDG_STATE_HOME", undo_testing::state_home())
        .args(["-c", &script])
        .args(&commands)
        .env("PATH", path)
        .current_dir(&dir)
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), transcript, "{page:?}");
    commands.len()
}

#[test]
fn the_examples_print_what_the_manual_says() {
    let top = std::env::var_os("UNDO_MANUAL").map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), PathBuf::from);
    let pages = top.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    assert!(try_page(&top.join("README.md")) > 0);
    assert!(pages.map(|page| try_page(&page)).sum::<usize>() > 0);
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let inside = |dir: PathBuf| dir.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let pages = inside(top.clone()).flat_map(inside).chain(inside(top));
    let anchor = |heading: &str| {
        let kept =
            heading.trim_start_matches(['#', ' ']).replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.to_lowercase().replace(' ', "-")
    };
    let mut links = 0;
    for page in pages.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|it| !it.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            let is_found = if heading.is_empty() {
                target.exists()
            } else {
                std::fs::read_to_string(target).is_ok_and(has_heading)
            };
            assert!(is_found, "{page:?}: {link}");
            links += 1;
        }
    }
    assert!(links > 0);
}
