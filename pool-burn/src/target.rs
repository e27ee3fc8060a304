//! The shape, device and dtype of the tensor that a constructor creates.

#![forbid(unsafe_code)]

use burn::tensor::kind::{Kind, TensorKind};
use burn::tensor::{DType, Tensor, TensorCreationOptions, TensorData};
use burn_std::Bytes;
use pool_core::Error;
use pool_core::source::{BufferError, TensorBuffer};

use crate::buffer::Buffer;
use crate::defaults::{cache_settings, get_settings, is_cached};
use crate::error::TensorError;
use crate::storable::Storable;

pub(crate) type TensorResult<const D: usize, E> =
    Result<Tensor<D, <E as Storable>::Kind>, TensorError>;

/// Returns the dtype that burn's constructors use for `options`. burn selects the storage of a
/// `bool` tensor itself.
#[inline]
pub(crate) fn resolve_dtype<E: Storable>(options: &TensorCreationOptions) -> DType {
    match (E::Kind::KIND, options.dtype) {
        (Kind::Bool, _) => E::dtype(),
        (_, Some(dtype)) => dtype,
        (Kind::Float, None) => get_settings(&options.device).float_dtype.into(),
        (Kind::Int, None) => get_settings(&options.device).int_dtype.into(),
    }
}

/// Evaluates `$rent` with `$T` as the element type of `$dtype`, and returns the buffer's bytes.
/// The constant conditions keep the other kinds from being instantiated for `$E`.
macro_rules! rent_as_dtype {
    ($E:ty, $dtype:expr, $T:ident => $rent:expr) => {
        $crate::target::rent_as_dtype!(@match $E, $dtype, $T => $rent;
            Float: F64 f64, F32 f32, Flex32 f32, F16 burn::tensor::f16, BF16 burn::tensor::bf16;
            Int: I64 i64, I32 i32, I16 i16, I8 i8, U64 u64, U32 u32, U16 u16, U8 u8;
        )
    };
    (@match $E:ty, $dtype:expr, $T:ident => $rent:expr; $($kind:ident: $($variant:ident $type:ty),*;)*) => {{
        use burn::tensor::kind::{Kind, TensorKind};
        match $dtype {
            $($(burn::tensor::DType::$variant if const { matches!(<$E as Storable>::Kind::KIND, Kind::$kind) } => {
                type $T = $type;
                $crate::target::into_bytes::<$T>($rent?)
            })*)*
            requested => return Err(TensorError::DTypeMismatch { values: <$E>::dtype(), requested }),
        }
    }};
}
pub(crate) use rent_as_dtype;

#[inline]
pub(crate) fn into_bytes<T: Storable>(buffer: TensorBuffer<T>) -> Bytes {
    Buffer::<T::Bits>::Owned(buffer.into_bits()).into_bytes()
}

/// `bytes` holds the elements of `shape` in `dtype`.
#[inline]
pub(crate) fn wrap_bytes<E: Storable, const D: usize>(
    shape: [usize; D],
    bytes: Bytes,
    dtype: DType,
    options: TensorCreationOptions,
) -> TensorResult<D, E> {
    // burn rejects a product of leading dimensions that overflows, even if the tensor is empty.
    let data = TensorData::try_from_bytes(bytes, shape, dtype)
        .map_err(|_| BufferError::new(&shape, Error::Overflow { shape: shape.into() }))?;
    let uncached_device = (!is_cached(&options.device)).then(|| options.device.clone());
    let tensor = Tensor::from_data(data, options.with_dtype(dtype));
    uncached_device.into_iter().for_each(cache_settings);
    Ok(tensor)
}
