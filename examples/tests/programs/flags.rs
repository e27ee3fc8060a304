use crate::run_program;

const TRAIN_BURN: &str = env!("CARGO_BIN_EXE_train-burn");
const TRAIN_CANDLE: &str = env!("CARGO_BIN_EXE_train-candle");
const TRAIN_NDARRAY: &str = env!("CARGO_BIN_EXE_train-ndarray");
const INFER_CANDLE: &str = env!("CARGO_BIN_EXE_infer-candle");
const SERVE_CANDLE: &str = env!("CARGO_BIN_EXE_serve-candle");

#[test]
fn version_flag_prints_the_program_name_and_version() {
    for program in [TRAIN_BURN, TRAIN_CANDLE, TRAIN_NDARRAY, INFER_CANDLE, SERVE_CANDLE] {
        let name = std::path::Path::new(program).file_stem().unwrap().display();
        let expected = format!("{name} {}\n", env!("CARGO_PKG_VERSION"));
        assert_eq!(run_program(program, &["--version"]), Ok(expected));
    }
}

#[test]
fn unsupported_flags_are_rejected_by_name() {
    for (program, args) in [
        (TRAIN_BURN, &["--lean-linear"][..]),
        (TRAIN_BURN, &["--device", "cuda"]),
        (TRAIN_BURN, &["--workers", "3"]),
        (TRAIN_NDARRAY, &["--lean-linear"]),
        (TRAIN_NDARRAY, &["--optimizer", "fused"]),
    ] {
        let message = run_program(program, args).unwrap_err();
        assert!(message.contains(args[0]), "{program} {args:?}: {message}");
    }
}

#[test]
fn cuda_device_without_the_backend_names_the_missing_feature() {
    if candle_core::utils::cuda_is_available() {
        return eprintln!("skipped: this build has candle's CUDA backend");
    }
    for (program, subcommand) in [
        (TRAIN_CANDLE, &[][..]),
        (SERVE_CANDLE, &[]),
        (INFER_CANDLE, &["bert"]),
        (INFER_CANDLE, &["llama"]),
    ] {
        let message =
            run_program(program, &[subcommand, &["--device", "cuda"]].concat()).unwrap_err();
        assert!(message.contains("--features candle-nn/cuda"), "{program}: {message}");
    }
}
