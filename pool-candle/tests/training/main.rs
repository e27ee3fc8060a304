//! Compares the operations, checkpoints and optimizer with candle's, and with finite differences.

mod adamw;
mod attention;
mod checkpoint;
mod dtypes;
mod gradients;
mod linear;
mod losses;
mod operations;
mod state;
mod support;
