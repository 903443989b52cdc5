//! Git's binary patches: each version whole, compressed with zlib, in lines of base 85.
//!
//! Files are streamed, so they may be of any size. Each is read twice: first for the hash that git checks it against.

use std::io::{self, Write};

use crate::Result;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1_smol::Sha1;

use crate::pair::Pair;
use crate::version::Version;
use undo_screen::{PLAIN, Screen};

const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with a letter that says how many bytes it encodes, from 1 to 52.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The header line with the names that git gives to both versions.
pub(super) fn index_line(pair: &Pair) -> Result<String> {
    Ok(format!("index {}..{}", blob_name(pair.before())?, blob_name(pair.after())?))
}

fn blob_name(version: Option<&Version>) -> Result<String> {
    let Some(version) = version else { return Ok("0".repeat(40)) };
    let mut hash = Sha1::from(format!("blob {}\0", version.stat.size));
    for part in version.parts() {
        hash.update(&part?);
    }
    Ok(hash.digest().to_string())
}

/// Prints the new version, and then the old one for `git apply --reverse`.
pub(super) fn print(pair: &Pair, screen: &mut Screen) -> Result<()> {
    screen.line(PLAIN, "GIT binary patch")?;
    for version in [pair.after(), pair.before()] {
        screen.line(PLAIN, format!("literal {}", version.map_or(0, |version| version.stat.size)))?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        for part in version.into_iter().flat_map(Version::parts) {
            encoder.write_all(&part?)?;
            let compressed = encoder.get_mut();
            let whole_lines = compressed.len() - compressed.len() % LENGTHS.len();
            print_base85(compressed.drain(..whole_lines).as_slice(), screen)?;
        }
        print_base85(&encoder.finish()?, screen)?;
        screen.line(PLAIN, "")?;
    }
    Ok(())
}

fn print_base85(bytes: &[u8], screen: &mut Screen) -> io::Result<()> {
    for bytes in bytes.chunks(LENGTHS.len()) {
        let mut line = vec![LENGTHS[bytes.len() - 1]];
        // Four bytes, padded with zeros at the end, make a big-endian number of five digits.
        for group in bytes.chunks(4) {
            let number = u32::from_be_bytes(std::array::from_fn(|i| group.get(i).copied().unwrap_or(0)));
            line.extend((0..5).rev().map(|place| DIGITS[(number / 85_u32.pow(place) % 85) as usize]));
        }
        screen.line(PLAIN, line)?;
    }
    Ok(())
}
