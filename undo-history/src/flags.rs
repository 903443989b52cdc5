//! Sets of small numbers, such as those of nodes or items, at one bit each.

use crate::tag::Items;

#[derive(Clone, Debug, Default)]
pub(crate) struct Flags(Vec<u64>);

impl Flags {
    pub(crate) fn has(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    /// Adds `number`, and returns whether it is new.
    pub(crate) fn insert(&mut self, number: u32) -> bool {
        let (is_new, word) = (!self.has(number), number as usize / 64);
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (number % 64);
        is_new
    }

    /// Removes `number`, and returns whether it was there.
    pub(crate) fn remove(&mut self, number: u32) -> bool {
        let was_there = self.has(number);
        self.0.get_mut(number as usize / 64).into_iter().for_each(|word| *word &= !(1 << (number % 64)));
        was_there
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.0.len() as u32 * 64).filter(|&number| self.has(number))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub(crate) fn ranges(&self) -> Items {
        self.iter().map(|number| number..number + 1).collect()
    }
}

impl FromIterator<u32> for Flags {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Flags {
        let mut flags = Flags::default();
        numbers.into_iter().for_each(|number| _ = flags.insert(number));
        flags
    }
}
