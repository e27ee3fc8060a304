//! A synthetic substitute for MNIST that needs no download: each class is a pattern, randomly shifted, with added noise.

use fastrand::Rng;

use super::{Dataset, Images};

const IMAGE_SIDE: usize = 28;
const CLASS_COUNT: u8 = 10;

/// A pattern is a grid of light and dark squares with this side length in pixels.
const SQUARE_SIDE: usize = 4;
const GRID_SIDE: usize = IMAGE_SIDE / SQUARE_SIDE + 1;

type Pattern = [[bool; GRID_SIDE]; GRID_SIDE];

impl Dataset {
    /// 12,800 training and 2,000 test images of 28 by 28 pixels in 10 classes.
    pub fn generate(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let patterns = [[[false; GRID_SIDE]; GRID_SIDE]; CLASS_COUNT as usize]
            .map(|pattern| pattern.map(|row| row.map(|_| rng.bool())));
        Self {
            train: generate_images(12_800, &patterns, &mut rng),
            test: generate_images(2_000, &patterns, &mut rng),
        }
    }
}

fn generate_images(image_count: usize, patterns: &[Pattern], rng: &mut Rng) -> Images {
    let labels: Vec<u8> = (0..image_count).map(|_| rng.u8(..CLASS_COUNT)).collect();
    let mut pixels = Vec::with_capacity(image_count * IMAGE_SIDE * IMAGE_SIDE);
    for &label in &labels {
        let pattern = &patterns[usize::from(label)];
        let (y_shift, x_shift) = (rng.usize(..SQUARE_SIDE), rng.usize(..SQUARE_SIDE));
        for (y, x) in
            (0..IMAGE_SIDE * IMAGE_SIDE).map(|index| (index / IMAGE_SIDE, index % IMAGE_SIDE))
        {
            let is_light = pattern[(y + y_shift) / SQUARE_SIDE][(x + x_shift) / SQUARE_SIDE];
            pixels.push(rng.u8(..208) + 48 * u8::from(is_light));
        }
    }
    Images { height: IMAGE_SIDE, width: IMAGE_SIDE, labels, pixels }
}
