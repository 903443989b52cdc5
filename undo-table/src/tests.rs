use std::collections::BTreeMap;
use std::sync::Arc;

use undo_disk::{Disk, Handle, Linux};

use crate::{Run, Scratch, Table};

type Rows = BTreeMap<(u8, Vec<u8>), Vec<u8>>;

fn directory(dir: &tempfile::TempDir) -> Handle {
    Linux::open(dir.path(), undo_disk::Backend::Sync).unwrap().root()
}

#[track_caller]
fn assert_holds(table: &Table<(u8, Vec<u8>), Vec<u8>>, model: &Rows) {
    assert!(table.scan(&()).map(Result::unwrap).eq(model.clone()));
    for group in 0..5 {
        let wanted = model.clone().into_iter().filter(|((first, _), _)| *first == group);
        assert!(table.scan(&group).map(Result::unwrap).eq(wanted));
    }
    for (group, name) in model.keys() {
        for key in [(*group, name.clone()), (*group, [name, &[1][..]].concat())] {
            assert_eq!(table.get(&key).unwrap().as_ref(), model.get(&key));
        }
    }
}

#[test]
fn a_table_agrees_with_a_map_however_often_it_spills() {
    let dir = tempfile::tempdir().unwrap();
    for (seed, budget) in (0..).zip([1, 500, 20_000, 1 << 30]) {
        for keeps_first in [false, true] {
            let (scratch, mut rng) = (Scratch::new(directory(&dir), budget), fastrand::Rng::with_seed(seed));
            let mut table = if keeps_first { Table::keeping_first(&scratch) } else { Table::new(&scratch) };
            let mut model = Rows::new();
            for _ in 0..1500 {
                let len = if rng.u8(..50) == 0 { 5000 } else { rng.usize(..7) };
                let key = (rng.u8(..4), std::iter::repeat_with(|| rng.u8(..3)).take(len).collect());
                let value = vec![rng.u8(..); rng.usize(..300)];
                table.insert(&key, &value).unwrap();
                if !(keeps_first && model.contains_key(&key)) {
                    model.insert(key, value);
                }
            }
            assert_holds(&table, &model);
            table.settle().unwrap();
            assert_holds(&table, &model);
        }
    }
}

#[test]
fn any_damaged_byte_of_a_stored_table_is_found() {
    let dir = tempfile::tempdir().unwrap();
    let (scratch, file) = (Scratch::new(directory(&dir), 1 << 20), directory(&dir).make_file(0o600).unwrap());
    let mut table = Table::<u32, u64>::new(&scratch);
    (0..3000).for_each(|number| table.insert(&number, &u64::from(number)).unwrap());
    let root = table.store(&file, 0).unwrap().unwrap();
    let open = || Table::<u32, u64>::stored(&scratch, Some(Run::new(&scratch, Arc::new(file.clone()), root.clone())));
    assert_eq!(open().get(&2999).unwrap(), Some(2999));
    for offset in root.span.clone().step_by(61).chain([root.span.end - 1]) {
        let mut byte = [0];
        file.read_at(&mut byte, offset).and_then(|_| file.write_at(&[byte[0] ^ 4], offset)).unwrap();
        assert!(open().verify().is_err(), "{offset}");
        file.write_at(&byte, offset).unwrap();
    }
    open().verify().unwrap();
}
