//! Matrix products on strided views, over the `gemm` crate's single-threaded kernels.

use core::mem::MaybeUninit;
use core::ops::Range;

use super::{Real, parallel};

/// The fewest multiply-adds that are worth waking a thread for.
const MIN_TASK_WORK: usize = 1 << 20;
/// The cost of packing a column of the right factor, relative to a row of the left one. `gemm`
/// always packs the right factor, and reads a row-major left one in place.
const COLUMN_COST: usize = 4;
/// Tiles start at multiples of this, so that threads share few cache lines.
const TILE_ALIGNMENT: usize = 16;

/// A strided view. Every element that `dims` and `strides` address is within `values`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    values: &'a [T],
    dims: [usize; 2],
    strides: [usize; 2],
}

impl<'a, T: Real> Matrix<'a, T> {
    pub fn new(values: &'a [T], dims: [usize; 2], strides: [usize; 2]) -> Self {
        if !dims.contains(&0) {
            let last_index = (dims[0] - 1) * strides[0] + (dims[1] - 1) * strides[1];
            assert!(last_index < values.len(), "index {last_index} exceeds {}", values.len());
        }
        Self { values, dims, strides }
    }

    pub fn from_rows(values: &'a [T], row_count: usize, column_count: usize) -> Self {
        Self::new(values, [row_count, column_count], [column_count, 1])
    }

    pub fn transpose(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        let values = self.values.get(rows.start * self.strides[0]..).unwrap_or_default();
        Self::new(values, [rows.len(), self.dims[1]], self.strides)
    }

    fn slice_columns(self, columns: Range<usize>) -> Self {
        self.transpose().slice_rows(columns).transpose()
    }
}

/// `scale * left * right`. Every destination is contiguous and row-major.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a, T> {
    left: Matrix<'a, T>,
    right: Matrix<'a, T>,
    scale: T,
    is_threaded: bool,
}

/// What a product is added to.
#[derive(Clone, Copy)]
enum Addend<'a, T> {
    Zero,
    /// The same row for each row of the product.
    Bias(&'a [T]),
    Destination,
}

/// A destination that tasks write disjoint tiles of.
struct SharedDestination<T>(*mut T);

// SAFETY: threads must not access one element concurrently, and `Product::run` gives each tile to
// one task.
unsafe impl<T: Send> Sync for SharedDestination<T> {}

impl<'a, T: Real> Product<'a, T> {
    pub fn new(left: Matrix<'a, T>, right: Matrix<'a, T>) -> Self {
        assert_eq!(left.dims[1], right.dims[0], "the inner dimensions differ");
        Self { left, right, scale: T::one(), is_threaded: true }
    }

    /// A product that runs on the calling thread, for use inside a task.
    pub fn new_serial(left: Matrix<'a, T>, right: Matrix<'a, T>, scale: T) -> Self {
        Self { scale, is_threaded: false, ..Self::new(left, right) }
    }

    /// Replaces the contents of `destination` with the product, plus `bias` in each row.
    pub fn write_to(self, destination: &mut Vec<T>, bias: Option<&[T]>) {
        let len = self.left.dims[0] * self.right.dims[1];
        destination.clear();
        destination.reserve_exact(len);
        let pointer = destination.spare_capacity_mut().as_mut_ptr().cast();
        // SAFETY: `pointer` is valid for writes of `len` elements, and these addends do not read it.
        // `run` initialises all of them, as `set_len` requires.
        unsafe {
            self.run(pointer, bias.map_or(Addend::Zero, Addend::Bias));
            destination.set_len(len);
        }
    }

    /// The product, plus `bias` in each row.
    pub fn into_vec(self, bias: Option<&[T]>) -> Vec<T> {
        let mut values = Vec::new();
        self.write_to(&mut values, bias);
        values
    }

    pub fn add_to(self, destination: &mut [T]) {
        assert_eq!(destination.len(), self.left.dims[0] * self.right.dims[1]);
        // SAFETY: `destination` is initialised, exclusively borrowed, and has the product's length.
        unsafe { self.run(destination.as_mut_ptr(), Addend::Destination) };
    }

    /// # Safety
    ///
    /// `destination` must be valid for exclusive writes of the whole product, and initialised if
    /// `addend` is `Destination`.
    unsafe fn run(self, destination: *mut T, addend: Addend<T>) {
        let ([row_count, depth], [_, column_count]) = (self.left.dims, self.right.dims);
        if row_count == 0 || column_count == 0 {
            return;
        }
        let [tile_rows, tile_columns] = self.select_tile_dims();
        let column_tile_count = column_count.div_ceil(tile_columns);
        let destination = &SharedDestination(destination);
        parallel::for_each(0..row_count.div_ceil(tile_rows) * column_tile_count, |tile| {
            let (row, column) =
                (tile / column_tile_count * tile_rows, tile % column_tile_count * tile_columns);
            let columns = column..column_count.min(column + tile_columns);
            let left = self.left.slice_rows(row..row_count.min(row + tile_rows));
            let right = self.right.slice_columns(columns.clone());
            let corner = { destination }.0.wrapping_add(row * column_count + column);
            if let Addend::Bias(bias) = addend {
                for row in 0..left.dims[0] {
                    let start = corner.wrapping_add(row * column_count).cast::<MaybeUninit<T>>();
                    // SAFETY: this row of the tile is within `destination`, and only this task
                    // accesses it.
                    unsafe { core::slice::from_raw_parts_mut(start, columns.len()) }
                        .write_copy_of_slice(&bias[columns.clone()]);
                }
            }
            // SAFETY: `Matrix::new` has checked the bounds of both factors. The tile is within
            // `destination`, only this task accesses it, and it is read only when initialised.
            unsafe {
                gemm::gemm(
                    left.dims[0],
                    right.dims[1],
                    depth,
                    corner,
                    1,
                    column_count as isize,
                    !matches!(addend, Addend::Zero),
                    left.values.as_ptr(),
                    left.strides[1] as isize,
                    left.strides[0] as isize,
                    right.values.as_ptr(),
                    right.strides[1] as isize,
                    right.strides[0] as isize,
                    T::one(),
                    self.scale,
                    false,
                    false,
                    false,
                    gemm::Parallelism::None,
                );
            }
        });
    }

    /// One tile per thread, in the grid that packs the fewest elements of the factors.
    fn select_tile_dims(&self) -> [usize; 2] {
        let ([row_count, depth], [_, column_count]) = (self.left.dims, self.right.dims);
        // A product with few rows is bound by reading `right`, which costs as much as 8 rows.
        let work = row_count.max(8).saturating_mul(column_count).saturating_mul(depth);
        let task_count = match work / MIN_TASK_WORK {
            count if count > 1 && self.is_threaded => count.min(parallel::get_thread_count()),
            _ => return [row_count, column_count],
        };
        let divide = |len: usize, count| len.div_ceil(count).next_multiple_of(TILE_ALIGNMENT);
        (1..=task_count)
            .filter(|count| task_count.is_multiple_of(*count))
            .map(|count| [divide(row_count, count), divide(column_count, task_count / count)])
            .min_by_key(|[rows, columns]| rows + COLUMN_COST * columns)
            .expect("1 divides `task_count`")
    }
}
