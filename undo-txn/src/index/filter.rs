//! A Bloom filter in which all of a key's bits share one 64-byte line, so a probe reads one page of it.

pub(super) const LINE: usize = 64;
const BITS_PER_KEY: u64 = 12;

/// The hash of a key. It is part of the file format, and must never change.
pub(super) fn hash(key: &[u8]) -> u64 {
    let spread = u64::from(crc32fast::hash(key)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (spread ^ (spread >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9)
}

pub(super) fn lines_for(keys: u64) -> u64 {
    (keys * BITS_PER_KEY).div_ceil(LINE as u64 * 8).max(1)
}

/// The offset of the key's line in a filter of `lines`.
pub(super) fn line_offset(hash: u64, lines: u64) -> usize {
    ((u128::from(hash) * u128::from(lines)) >> 64) as usize * LINE
}

fn bits(hash: u64) -> impl Iterator<Item = (usize, u8)> {
    let mixed = (hash ^ (hash >> 32)).wrapping_mul(0x94D0_49BB_1331_11EB);
    (1..=6).map(move |i| (mixed >> (64 - 9 * i)) as usize % 512).map(|bit| (bit / 8, 1 << (bit % 8)))
}

pub(super) fn add(line: &mut [u8], hash: u64) {
    bits(hash).for_each(|(byte, mask)| line[byte] |= mask);
}

pub(super) fn may_hold(line: &[u8], hash: u64) -> bool {
    bits(hash).all(|(byte, mask)| line[byte] & mask != 0)
}
