//! Runs a small network on burn's `flex` backend inside one fixed region, as firmware would, and
//! prints the region size that it needs.
//!
//! The region is the global allocator, so it also holds burn's results, metadata and scratch space.
//! The weights are static and use none of it.

use core::mem::MaybeUninit;

use burn::tensor::activation::relu;
use burn::tensor::module::linear;
use burn::tensor::{Device, Tensor};
use pool_burn::{RegionPool, SharedData, TensorError};

/// Generous, for the measurement. Set it to the printed size afterwards.
const REGION_BYTES: usize = 64 << 20;
const IMAGE_SIDE: usize = 16;
const PIXEL_COUNT: usize = IMAGE_SIDE * IMAGE_SIDE;
const LINE_COUNT: usize = 2 * IMAGE_SIDE;
const CLASS_NAMES: [&str; 2] = ["horizontal", "vertical"];

static mut REGION: [MaybeUninit<u8>; REGION_BYTES] = [MaybeUninit::uninit(); REGION_BYTES];

#[global_allocator]
#[expect(clippy::deref_addrof, reason = "a direct reference to a `static mut` is denied")]
// SAFETY: no other code refers to `REGION`, so this is the only reference to it.
static HEAP: RegionPool = RegionPool::new(unsafe { &mut *&raw mut REGION });

/// Hidden unit `line` computes the mean of that line's pixels.
static HIDDEN_WEIGHTS: [[f32; LINE_COUNT]; PIXEL_COUNT] = {
    let (mut weights, mut pixel) = ([[0.0; LINE_COUNT]; PIXEL_COUNT], 0);
    while pixel < PIXEL_COUNT {
        let [row, column] = get_lines(pixel);
        weights[pixel][row] = 1.0 / IMAGE_SIDE as f32;
        weights[pixel][column] = 1.0 / IMAGE_SIDE as f32;
        pixel += 1;
    }
    weights
};
/// A hidden unit is active if more than half of its line is set.
static HIDDEN_BIAS: [f32; LINE_COUNT] = [-0.5; LINE_COUNT];
/// Each class sums the hidden units of its orientation.
static OUTPUT_WEIGHTS: [[[f32; 2]; IMAGE_SIDE]; 2] =
    [[[1.0, 0.0]; IMAGE_SIDE], [[0.0, 1.0]; IMAGE_SIDE]];

/// Returns the two lines through `pixel`. The rows are numbered first, and then the columns.
const fn get_lines(pixel: usize) -> [usize; 2] {
    [pixel / IMAGE_SIDE, IMAGE_SIDE + pixel % IMAGE_SIDE]
}

fn load_weights<const D: usize>(
    shape: [usize; D],
    weights: &'static [f32],
) -> Result<Tensor<D>, TensorError> {
    pool_burn::from_shared(shape, SharedData::from_static(weights), &Device::flex())
}

/// Draws each line in an image of its own, and returns the predicted class of each image.
fn classify_lines() -> Result<Vec<usize>, TensorError> {
    let hidden_weights = load_weights([PIXEL_COUNT, LINE_COUNT], HIDDEN_WEIGHTS.as_flattened())?;
    let hidden_bias = load_weights([LINE_COUNT], &HIDDEN_BIAS)?;
    let output_weights =
        load_weights([LINE_COUNT, 2], OUTPUT_WEIGHTS.as_flattened().as_flattened())?;
    let classify_line = |line| {
        let get_pixel = |pixel| f32::from(get_lines(pixel).contains(&line));
        let image = pool_burn::from_fn([1, PIXEL_COUNT], get_pixel, &Device::flex())?;
        let hidden = relu(linear(image, hidden_weights.clone(), Some(hidden_bias.clone())));
        Ok(hidden.matmul(output_weights.clone()).argmax(1).into_scalar::<i32>() as usize)
    };
    (0..LINE_COUNT).map(classify_line).collect()
}

fn main() -> Result<(), TensorError> {
    let classes = classify_lines()?;
    for (class, name) in CLASS_NAMES.iter().enumerate() {
        let count = classes.iter().filter(|&&predicted| predicted == class).count();
        println!("{count} of {LINE_COUNT} images show a {name} line");
    }
    let stats = HEAP.stats();
    println!("{stats}");
    // The allocator serves a request from a larger size class, so it needs headroom.
    println!("region size needed: {} bytes", stats.high_water_bytes + stats.high_water_bytes / 8);
    Ok(())
}

#[test]
fn lines_are_classified_and_repeated_runs_need_no_more_of_the_region() {
    assert_eq!(classify_lines().unwrap(), [[0; IMAGE_SIDE], [1; IMAGE_SIDE]].as_flattened());
    let high_water_bytes = HEAP.stats().high_water_bytes;
    (0..10).for_each(|_| drop(classify_lines().unwrap()));
    assert!(HEAP.stats().high_water_bytes <= high_water_bytes + high_water_bytes / 8);
}
