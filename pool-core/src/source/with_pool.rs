//! The `WithPool` type of an adapter. It is defined by macros, because an adapter can add inherent
//! methods only to a type of its own.

/// Defines `WithPool`, `with_pool` and `with_allocator`.
#[doc(hidden)]
#[macro_export]
macro_rules! define_with_pool {
    () => {
        /// The constructors on the source that [`with_pool`] or [`with_allocator`] was given.
        #[derive(Debug)]
        pub struct WithPool<'a, S = $crate::TensorPool>(&'a S);

        /// Returns the constructors on `pool`, whose upstream may be any allocator.
        #[inline]
        pub fn with_pool<A: $crate::Allocator>(
            pool: &$crate::TensorPool<A>,
        ) -> WithPool<'_, $crate::TensorPool<A>> {
            WithPool(pool)
        }

        /// Returns the constructors on a `CachingAllocator` or another `TensorAllocator`.
        #[inline]
        pub fn with_allocator<A, T>(
            allocator: &$crate::source::SharedAllocator<A, T>,
        ) -> WithPool<'_, $crate::source::SharedAllocator<A, T>> {
            WithPool(allocator)
        }

        impl<A: $crate::Allocator> WithPool<'_, $crate::TensorPool<A>> {
            /// Returns the pool's statistics.
            pub fn stats(self) -> $crate::PoolStats {
                self.0.stats()
            }
        }

        impl<S> Clone for WithPool<'_, S> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<S> Copy for WithPool<'_, S> {}
    };
}

/// Defines each constructor as a method of `WithPool`, and as a free function on the shared pool.
/// In a body, `$source` is a reference to the source. Generic parameters are in square brackets.
#[doc(hidden)]
#[macro_export]
macro_rules! define_constructors {
    ($source:ident => $(
        $(#[$attribute:meta])*
        fn $name:ident[$($generics:tt)*]($($parameter:ident: $type:ty),* $(,)?) -> $output:ty
        $body:block
    )*) => {
        $crate::define_with_pool!();

        #[allow(clippy::wrong_self_convention, reason = "the names are the free functions'")]
        impl<S: $crate::source::TensorSource + Clone + Send + Sync + 'static> WithPool<'_, S> {$(
            #[doc = concat!("As [`", stringify!($name), "`], on this source.")]
            #[inline]
            pub fn $name<$($generics)*>(self, $($parameter: $type),*) -> $output {
                let $source = self.0;
                $body
            }
        )*}

        $(
            $(#[$attribute])*
            #[inline]
            pub fn $name<$($generics)*>($($parameter: $type),*) -> $output {
                let $source = &$crate::source::SharedPool;
                $body
            }
        )*

        /// Returns the statistics of the shared pool, which the free functions rent from.
        pub fn stats() -> $crate::PoolStats {
            $crate::TensorPool::shared().stats()
        }
    };
}

/// Re-exports the types that an adapter's API or the manual shows and that need no `std`.
#[doc(hidden)]
#[macro_export]
macro_rules! reexport_pool_types {
    () => {
        pub use $crate::source::{
            BufferError, HostAllocator, SharedAllocator, TensorBuffer, TensorElement, TensorSource,
        };
        pub use $crate::{
            Advice, AllocError, Allocator, CachedTensor, CachingAllocator, DeviceStats, Disposal,
            Element, Error, GlobalStats, Lease, PoolOptions, PoolStats, Refusals, RegionPool,
            RegionStats, SharedData, TensorAllocator, TensorPool, TensorStorage, reclaim,
        };
    };
}
