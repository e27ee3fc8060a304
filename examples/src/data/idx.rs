//! MNIST's IDX format: the bytes 0, 0, 8 (unsigned bytes) and the number of dimensions, a
//! big-endian `u32` for each dimension, and then the values.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use super::{Dataset, Images};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

impl Dataset {
    /// Reads the `train` and `t10k` images and labels in `directory`.
    pub fn read_idx(directory: &Path) -> Result<Self> {
        let (train, train_path) = read_images(directory, "train")?;
        let (test, test_path) = read_images(directory, "t10k")?;
        ensure!(
            (train.height, train.width) == (test.height, test.width),
            "{} has images of {}x{}, but those in {} are {}x{}",
            test_path.display(),
            test.height,
            test.width,
            train_path.display(),
            train.height,
            train.width,
        );
        Ok(Self { train, test })
    }
}

fn read_images(directory: &Path, split: &str) -> Result<(Images, PathBuf)> {
    let images_path = find_file(directory, &format!("{split}-images"), 3)?;
    let labels_path = find_file(directory, &format!("{split}-labels"), 1)?;
    let describe_failure = |path: &Path| format!("cannot read {}", path.display());
    let ([image_count, height, width], pixels) =
        read_file(&images_path).with_context(|| describe_failure(&images_path))?;
    let ([label_count], labels) =
        read_file(&labels_path).with_context(|| describe_failure(&labels_path))?;
    ensure!(
        image_count == label_count,
        "{} has {image_count} images, but {} has {label_count} labels",
        images_path.display(),
        labels_path.display(),
    );
    Ok((Images { height, width, labels, pixels }, images_path))
}

/// Tries the file names that downloads and archive tools produce, also in a subdirectory of that name.
fn find_file(directory: &Path, stem: &str, rank: usize) -> Result<PathBuf> {
    fs::read_dir(directory)
        .with_context(|| format!("cannot open the directory {}", directory.display()))?;
    let (dashed, dotted) = (format!("{stem}-idx{rank}-ubyte"), format!("{stem}.idx{rank}-ubyte"));
    let names = [dashed.clone(), dotted.clone(), format!("{dashed}.gz"), format!("{dotted}.gz")];
    [directory.to_owned(), directory.join(&dashed)]
        .iter()
        .flat_map(|directory| names.iter().map(|name| directory.join(name)))
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "{} is missing; looked for {}",
                directory.join(&dashed).display(),
                names.join(", ")
            )
        })
}

fn read_file<const RANK: usize>(path: &Path) -> Result<([usize; RANK], Vec<u8>)> {
    let mut file = BufReader::new(File::open(path)?);
    // Browsers unpack downloads without renaming them, so the magic number decides.
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        decode_idx(MultiGzDecoder::new(file))
    } else {
        decode_idx(file)
    }
}

fn decode_idx<const RANK: usize>(mut input: impl Read) -> Result<([usize; RANK], Vec<u8>)> {
    match read_exactly(&mut input, 4, "header")?[..] {
        [0, 0, 8, rank] if usize::from(rank) == RANK => {}
        [0, 0, 8, rank] => {
            bail!("it has {rank} dimensions, not {RANK}; are images and labels swapped?")
        }
        [0, 0, type_code, _] => {
            bail!("its values are of IDX type {type_code:#04x}, not unsigned bytes (0x08)")
        }
        ref start => bail!("it is not an IDX file: it starts with \"{}\"", start.escape_ascii()),
    }
    let header = read_exactly(&mut input, 4 * RANK, "header")?;
    let shape: [usize; RANK] =
        std::array::from_fn(|axis| u32::from_be_bytes(header.as_chunks().0[axis]) as usize);
    let len = shape.iter().try_fold(1_usize, |len, &dimension| len.checked_mul(dimension));
    let len =
        len.with_context(|| format!("its header gives the shape {shape:?}, whose size overflows"))?;
    ensure!(len > 0, "it is empty: its header gives the shape {shape:?}");
    let values = read_exactly(&mut input, len, "data")?;
    // Reading to the end also checks a gzip stream's checksum.
    let is_at_end = input.read(&mut [0]).context("it is truncated or corrupt at its end")? == 0;
    ensure!(is_at_end, "it is longer than the shape {shape:?} in its header");
    Ok((shape, values))
}

/// Grows the buffer as bytes arrive, so that a corrupt header cannot force a large allocation.
fn read_exactly(input: impl Read, len: usize, section: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let result = input.take(len as u64).read_to_end(&mut bytes);
    result.with_context(|| {
        format!("it is truncated or corrupt after {} bytes of its {section}", bytes.len())
    })?;
    ensure!(
        bytes.len() == len,
        "it is truncated: its {section} has {} of {len} bytes",
        bytes.len()
    );
    Ok(bytes)
}
