//! A pooled batcher and memory metrics for burn's `Learner`.

#![forbid(unsafe_code)]

use std::format;
use std::string::String;
use std::sync::Arc;
use std::vec::Vec;

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::{DType, Device, Tensor, TensorCreationOptions, TensorReadError};
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};
use pool_core::{DeviceStats, TensorPool, global};

use crate::construct::with_pool;
use crate::storable::Storable;

/// A [`Batcher`] that stacks pairs of a row and a label into two pooled tensors.
///
/// ```
/// use burn::data::dataloader::batcher::Batcher;
/// use burn::tensor::Device;
///
/// let batcher = pool_burn::train::PooledBatcher::<f32, 3>::new([2, 2]);
/// let (images, labels) = batcher.batch(vec![([0.5; 4], 7_i32), ([0.0; 4], 1)], &Device::flex());
/// assert_eq!((images.dims(), labels.dims()), ([2, 2, 2], [2]));
/// ```
///
/// Both tensors have the device's default dtypes, unless others are set. A `Batcher` cannot return
/// an error, so a row of another length is a panic that names the row.
#[derive(Clone, Debug)]
pub struct PooledBatcher<E, const D: usize> {
    shape: [usize; D],
    pool: TensorPool,
    row_dtype: Option<DType>,
    label_dtype: Option<DType>,
    element: core::marker::PhantomData<E>,
}

impl<E, const D: usize> PooledBatcher<E, D> {
    /// Creates a batcher for rows of `row_shape`, which has one dimension fewer than a batch.
    pub fn new<const ROW: usize>(row_shape: [usize; ROW]) -> Self {
        const { assert!(ROW + 1 == D, "a batch has one dimension more than a row") };
        let shape =
            core::array::from_fn(|axis| axis.checked_sub(1).map_or(0, |axis| row_shape[axis]));
        Self {
            shape,
            pool: TensorPool::shared().clone(),
            row_dtype: None,
            label_dtype: None,
            element: core::marker::PhantomData,
        }
    }

    /// Rents from `pool` instead of [`TensorPool::shared`].
    #[must_use]
    pub fn with_pool(self, pool: TensorPool) -> Self {
        Self { pool, ..self }
    }

    /// Sets the dtype of the stacked rows.
    #[must_use]
    pub fn with_row_dtype(self, dtype: DType) -> Self {
        Self { row_dtype: Some(dtype), ..self }
    }

    /// Sets the dtype of the labels.
    #[must_use]
    pub fn with_label_dtype(self, dtype: DType) -> Self {
        Self { label_dtype: Some(dtype), ..self }
    }
}

impl<E, R, L, const D: usize> Batcher<(R, L), (Tensor<D, E::Kind>, Tensor<1, L::Kind>)>
    for PooledBatcher<E, D>
where
    E: Storable,
    R: AsRef<[E]>,
    L: Storable,
{
    fn batch(
        &self,
        items: Vec<(R, L)>,
        device: &Device,
    ) -> (Tensor<D, E::Kind>, Tensor<1, L::Kind>) {
        let [row_options, label_options] = [self.row_dtype, self.label_dtype]
            .map(|dtype| TensorCreationOptions { device: device.clone(), dtype });
        let (pooled, mut shape) = (with_pool(&self.pool), self.shape);
        shape[0] = items.len();
        let rows = pooled.stack(shape, items.iter().map(|(row, _)| row), row_options);
        let labels = pooled.from_fn([items.len()], |index| items[index].1, label_options);
        rows.and_then(|rows| Ok((rows, labels?))).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// One memory statistic, in MiB, for the training dashboard.
///
/// burn reads metrics asynchronously on another thread. For a step's exact statistics, call
/// [`step`](crate::step) in `TrainStep::step`.
#[derive(Clone)]
pub struct MemoryMetric {
    name: MetricName,
    /// `None` for the host.
    device: Option<String>,
    get_value: fn(DeviceStats) -> Option<u64>,
    state: NumericMetricState,
}

impl MemoryMetric {
    /// The host's busy bytes.
    pub fn busy() -> Self {
        Self::new("Busy Memory", |stats| Some(stats.busy_bytes))
    }

    /// The host's peak busy bytes.
    pub fn peak() -> Self {
        Self::new("Peak Memory", |stats| stats.peak_busy_bytes)
    }

    /// The host's cached bytes.
    pub fn free() -> Self {
        Self::new("Cached Memory", |stats| Some(stats.free_bytes))
    }

    /// The same statistic for a [registered](crate::device::register) device, or NaN if it has none.
    #[must_use]
    pub fn on(self, device: &str) -> Self {
        Self {
            name: Arc::new(format!("{} ({device})", self.name)),
            device: Some(device.into()),
            ..self
        }
    }

    fn new(name: &str, get_value: fn(DeviceStats) -> Option<u64>) -> Self {
        Self {
            name: Arc::new(name.into()),
            device: None,
            get_value,
            state: NumericMetricState::default(),
        }
    }

    fn read_bytes(&self) -> Option<u64> {
        (self.get_value)(match &self.device {
            Some(device) => global::devices().into_iter().find(|(name, _)| name == device)?.1,
            None => global::stats().into(),
        })
    }

    fn create_format_options(&self) -> FormatOptions {
        FormatOptions::new(self.name()).unit("MiB").precision(1)
    }
}

impl Metric for MemoryMetric {
    type Input = ();

    fn name(&self) -> MetricName {
        self.name.clone()
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes { unit: Some("MiB".into()), higher_is_better: false }.into()
    }

    fn update(&mut self, _: &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.state.update(
            self.read_bytes().map_or(f64::NAN, |bytes| bytes as f64 / f64::from(1 << 20)),
            1,
        );
        Ok(self.state.compute_update(self.create_format_options()))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(self.state.compute_final(self.create_format_options()))
    }

    fn clear(&mut self) {
        self.state.reset();
    }
}

impl Numeric for MemoryMetric {
    fn value(&self) -> Option<NumericEntry> {
        Some(self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}
