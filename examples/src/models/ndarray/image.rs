//! Patches and pooling over a batch of images, stored as one row of channels per pixel.

use ndarray::{Array2, ArrayRef2, Zip, s};

/// The size of each image.
#[derive(Clone, Copy)]
pub(super) struct ImageSize {
    pub(super) height: usize,
    pub(super) width: usize,
}

impl ImageSize {
    pub(super) fn count_pixels(self) -> usize {
        self.height * self.width
    }

    /// im2col: concatenates the channels of each pixel's 3x3 neighbourhood, with zero padding.
    pub(super) fn extract_patches(self, x: &ArrayRef2<f32>) -> Array2<f32> {
        let (row_count, channels) = x.dim();
        let mut patches = Array2::zeros((row_count, 9 * channels));
        for (row, tap, neighbour) in self.iter_neighbours(row_count) {
            patches
                .slice_mut(s![row, tap * channels..(tap + 1) * channels])
                .assign(&x.row(neighbour));
        }
        patches
    }

    /// col2im: the transpose of [`Self::extract_patches`].
    pub(super) fn sum_patches(self, patches: &ArrayRef2<f32>) -> Array2<f32> {
        let (row_count, channels) = (patches.nrows(), patches.ncols() / 9);
        let mut x = Array2::zeros((row_count, channels));
        for (row, tap, neighbour) in self.iter_neighbours(row_count) {
            x.row_mut(neighbour)
                .scaled_add(1.0, &patches.slice(s![row, tap * channels..(tap + 1) * channels]));
        }
        x
    }

    pub(super) fn max_pool(self, x: &ArrayRef2<f32>) -> Array2<f32> {
        let mut pooled = Array2::from_elem((x.nrows() / 4, x.ncols()), f32::NEG_INFINITY);
        for (row, pixel) in x.rows().into_iter().enumerate() {
            pooled
                .row_mut(self.get_pooled_row(row))
                .zip_mut_with(&pixel, |maximum, &value| *maximum = maximum.max(value));
        }
        pooled
    }

    /// Routes the gradient at `pooled` to the first pixel of `x` that held each maximum.
    pub(super) fn max_pool_backward(
        self,
        gradient: &ArrayRef2<f32>,
        x: &ArrayRef2<f32>,
        pooled: &ArrayRef2<f32>,
    ) -> Array2<f32> {
        let mut unrouted_gradient = gradient.to_owned();
        let mut input_gradient = Array2::zeros(x.dim());
        for (row, pixel) in input_gradient.rows_mut().into_iter().enumerate() {
            let window = self.get_pooled_row(row);
            Zip::from(pixel)
                .and(x.row(row))
                .and(pooled.row(window))
                .and(unrouted_gradient.row_mut(window))
                .for_each(|pixel_gradient, value, maximum, unrouted_gradient| {
                    if value == maximum {
                        *pixel_gradient = std::mem::take(unrouted_gradient);
                    }
                });
        }
        input_gradient
    }

    fn get_pooled_row(self, row: usize) -> usize {
        row / self.width / 2 * (self.width / 2) + row % self.width / 2
    }

    /// Yields `(row, tap, neighbour_row)` for each of the nine taps that lies inside the image.
    fn iter_neighbours(self, row_count: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..row_count).flat_map(move |row| {
            let (y, x) = (row % self.count_pixels() / self.width, row % self.width);
            (0..9).filter_map(move |tap| {
                let is_inside = (1..=self.height).contains(&(y + tap / 3))
                    && (1..=self.width).contains(&(x + tap % 3));
                is_inside.then(|| (row, tap, row + tap / 3 * self.width + tap % 3 - self.width - 1))
            })
        })
    }
}
