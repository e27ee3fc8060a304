use std::fs;
use std::io::Write;

use examples::data::Dataset;
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

const IMAGES_FILE_NAME: &str = "train-images-idx3-ubyte";
const IMAGE_COUNT: u32 = 48;

fn encode_idx(shape: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let dimensions = shape.iter().flat_map(|dimension| dimension.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(dimensions).chain(values).collect()
}

/// Image `i` is of class `i % 3`, which shows as one light band out of three.
fn encode_images() -> Vec<u8> {
    let pixel =
        |index: u32| if index % 96 / 32 == index / 96 % 3 { 255 } else { (index % 31) as u8 };
    encode_idx(&[IMAGE_COUNT, 12, 8], (0..IMAGE_COUNT * 96).map(pixel))
}

fn encode_labels(count: u32) -> Vec<u8> {
    encode_idx(&[count], (0..count).map(|index| (index % 3) as u8))
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn create_small_dataset() -> TempDir {
    let directory = TempDir::new().unwrap();
    for split in ["train", "t10k"] {
        fs::write(directory.path().join(format!("{split}-images-idx3-ubyte")), encode_images())
            .unwrap();
        fs::write(
            directory.path().join(format!("{split}-labels-idx1-ubyte")),
            encode_labels(IMAGE_COUNT),
        )
        .unwrap();
    }
    directory
}

fn read_with_training_images(name: &str, bytes: &[u8]) -> anyhow::Result<Dataset> {
    let directory = create_small_dataset();
    fs::remove_file(directory.path().join(IMAGES_FILE_NAME)).unwrap();
    let path = directory.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    Dataset::read_idx(directory.path())
}

#[test]
fn reads_every_common_file_name_with_and_without_gzip() {
    let expected = Dataset::read_idx(create_small_dataset().path()).unwrap();
    assert_eq!((expected.train.height, expected.train.width, expected.count_classes()), (12, 8, 3));
    assert_eq!(expected.train.get_batch(&[4]).collect_features()[32], 1.0);
    for name in [
        IMAGES_FILE_NAME,
        "train-images.idx3-ubyte",
        "train-images-idx3-ubyte.gz",
        "train-images.idx3-ubyte.gz",
        "train-images-idx3-ubyte/train-images.idx3-ubyte",
    ] {
        for bytes in [encode_images(), compress_gzip(&encode_images())] {
            assert_eq!(
                read_with_training_images(name, &bytes).unwrap().train,
                expected.train,
                "{name}"
            );
        }
    }
}

#[test]
fn invalid_file_error_names_the_path_and_the_cause() {
    let (plain, gzipped) = (encode_images(), compress_gzip(&encode_images()));
    for (name, bytes, cause) in [
        ("unrelated-name", plain.clone(), "is missing"),
        (IMAGES_FILE_NAME, Vec::new(), "truncated: its header has 0 of 4 bytes"),
        (IMAGES_FILE_NAME, plain[..116].to_vec(), "truncated: its data has 100 of 4608 bytes"),
        (IMAGES_FILE_NAME, gzipped[..gzipped.len() / 2].to_vec(), "truncated"),
        (IMAGES_FILE_NAME, gzipped[..gzipped.len() - 2].to_vec(), "truncated"),
        (IMAGES_FILE_NAME, [&plain[..], &[0]].concat(), "longer than"),
        (IMAGES_FILE_NAME, b"<html>Not found</html>".to_vec(), "not an IDX file"),
        (IMAGES_FILE_NAME, encode_labels(IMAGE_COUNT), "swapped"),
        (IMAGES_FILE_NAME, encode_idx(&[0, 12, 8], []), "empty"),
        (IMAGES_FILE_NAME, encode_idx(&[u32::MAX; 3], []), "overflows"),
        (IMAGES_FILE_NAME, encode_idx(&[1, 12, 8], [0; 96]), "has 1 images, but"),
        (IMAGES_FILE_NAME, encode_idx(&[IMAGE_COUNT, 1, 1], [0; IMAGE_COUNT as usize]), "are 1x1"),
    ] {
        let message = format!("{:#}", read_with_training_images(name, &bytes).err().expect(cause));
        assert!(message.contains(IMAGES_FILE_NAME) && message.contains(cause), "{message}");
    }
}
