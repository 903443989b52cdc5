//! The folders of this crate form layers, as ARCHITECTURE.md says.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::path::Path;

/// Lowest first.
const LAYERS: [&str; 6] = ["namespace", "read", "write", "undo", "external", "manager"];

#[test]
fn no_folder_imports_from_a_layer_above_it() {
    let (source, mut imports) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), 0);
    for (rank, layer) in LAYERS.iter().enumerate().take(LAYERS.len() - 1) {
        for file in source.join(layer).read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let text = std::fs::read_to_string(&file).unwrap();
            for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
                // A path starts after `crate::`, or anywhere in the braces that follow that.
                let paths = line.split("crate::").skip(1).flat_map(|rest| rest.split(['{', ',']));
                let heads = paths.map(|path| path.trim_start().split([':', ';', '}']).next().unwrap());
                for used in heads.filter_map(|head| LAYERS.iter().position(|layer| *layer == head)) {
                    assert!(used <= rank, "{file:?}: {line}");
                    imports += 1;
                }
            }
        }
    }
    assert!(imports > 0);
}
