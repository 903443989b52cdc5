//! `stores`, and `forget --all --store`.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::site::{Site, outcome};

impl Site {
    /// Makes a root beside the site's, runs `script` there with these flags, and returns its store.
    fn other_root(&self, name: &str, flags: &str, script: &str) -> PathBuf {
        self.bare(&format!("mkdir -p ../{name}/d; cd ../{name}; echo SECRET > d/f; echo SECRET > g"));
        let (root, mut run) = (self.dir.path().join(name), self.run_with(flags, script));
        let (status, _, err) = outcome(run.current_dir(&root).env("UNDO_ROOT", &root).output().unwrap());
        assert_eq!(status, 0, "{err}");
        undo_home::store_dir(&root).unwrap()
    }

    /// The exit status, the result and the messages.
    fn forget_store(&self, store: &std::path::Path) -> (i32, Value, String) {
        let (status, out, err) = self.call(&["forget", "--all", "--json", "--store", store.to_str().unwrap()]);
        (status, serde_json::from_str(&out).unwrap(), err)
    }

    fn stores(&self) -> Vec<Value> {
        let (status, out, err) = self.call(&["stores", "--json"]);
        assert_eq!(status, 0, "{err}");
        serde_json::from_str::<Value>(&out).unwrap()["stores"].as_array().unwrap().clone()
    }
}

#[test]
fn stores_lists_each_with_its_root_and_size() {
    let site = Site::new();
    assert_eq!((site.call(&["stores"]).1, site.stores()), ("no stores\n".into(), Vec::new()));
    let stores = ["kept", "gone", "detached"].map(|name| site.other_root(name, "", "rm g"));
    site.bare("rm -r ../gone; $UNDO_BIN --root ../detached detach");
    let listed = site.stores();
    let facts = |name: &str| {
        let store = listed.iter().find(|store| store["root"].as_str().unwrap().ends_with(name)).unwrap();
        assert!(store["bytes"].as_u64().unwrap() > 4096, "{store}");
        (store["gone"] == true, store["attached"] == true)
    };
    assert_eq!(["/kept", "/gone", "/detached"].map(facts), [(false, true), (true, false), (false, false)]);
    assert_eq!(listed.len(), 3);
    let text = site.call(&["stores"]).1;
    assert!(text.contains(stores[1].to_str().unwrap()) && text.contains("/gone (gone)\n"), "{text}");
}

#[test]
fn the_named_store_is_emptied_and_not_that_of_the_current_root() {
    let site = Site::new();
    assert_eq!(site.sh("rm conf").0, 0);
    let store = site.other_root("other", "", "rm g");
    assert_eq!(site.forget_store(&store).1["forgotten"], json!([1]));
    assert!(store.exists());

    let store = site.other_root("gone", "", "chmod 500 d; mv d e; echo new > g");
    site.bare("chmod -R u+w ../gone; rm -r ../gone");
    let (status, result, _) = site.forget_store(&store);
    assert_eq!((status, result), (0, json!({ "forgotten": [1], "removed": true, "kept": [] })));
    assert_eq!(site.bare("grep -rla SECRET ../state || test $? = 1"), "");
    assert!(!store.exists());

    for no_store in [&store, &site.root] {
        assert_eq!(site.forget_store(no_store).0, 1);
    }
    assert_eq!((site.call(&["undo"]).0, &*site.read("conf")), (0, "old\n"));
}

#[test]
fn rescued_files_stay_and_a_root_that_only_moved_goes_on() {
    let site = Site::new();
    let store = site.other_root("other", "", "rm g");
    site.bare("mkdir ../other/.undo/rescued/7; echo theirs > ../other/.undo/rescued/7/f; mv ../other ../moved");
    let (status, result, err) = site.forget_store(&store);
    assert_eq!((status, result), (0, json!({ "forgotten": [1], "removed": false, "kept": [store.join("rescued")] })));
    assert!(err.contains("rescued is kept"), "{err}");
    let script = "cd ../moved; $UNDO_BIN --root . run -- rm d/f; cat .undo/rescued/7/f";
    assert_eq!(site.bare(script), "theirs\n");
}

#[test]
fn a_store_that_is_in_use_or_has_unfinished_work_loses_nothing() {
    let site = Site::new();
    let held = site.other_root("held", "--hold h", "echo new > g");
    site.bare("mv ../held ../moved");
    let (status, _, err) = site.forget_store(&held);
    assert!(status == 1 && err.contains("unfinished work"), "{err}");
    assert_eq!(site.bare("$UNDO_BIN --root ../moved rollback h >&2; cat ../moved/g"), "SECRET\n");

    let store = site.other_root("open", "", "rm g");
    let open = undo_fs::Store::open(site.dir.path().join("open")).unwrap();
    site.bare("mv ../open ../elsewhere");
    assert_eq!(site.forget_store(&store).0, 1);
    drop(open);
    assert_eq!(site.bare("$UNDO_BIN --root ../elsewhere undo >&2; cat ../elsewhere/g"), "SECRET\n");
}
