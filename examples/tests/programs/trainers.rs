use examples::report::Summary;

use crate::idx::create_small_dataset;

fn run_trainer(program: &str, args: &[&str]) -> Result<String, String> {
    let data = create_small_dataset();
    let common_args = ["--data", data.path().to_str().unwrap(), "--batch-size", "20"];
    crate::run_program(program, &[&common_args, args].concat())
}

fn run_tiny_model(program: &str, flags: &[&str]) -> Summary {
    serde_json::from_str(
        &run_trainer(program, &[&["--model", "tiny", "--json"], flags].concat()).unwrap(),
    )
    .unwrap()
}

/// Runs 60 steps, some on a short batch, and returns standard output.
fn assert_no_growth_warning(program: &str, flags: &[&str]) -> String {
    let data = create_small_dataset();
    let common_args = [
        "--data",
        data.path().to_str().unwrap(),
        "--batch-size",
        "45",
        "--epochs",
        "30",
        "--model",
        "tiny",
    ];
    let (stdout, stderr) =
        crate::run_program_with_settings("report", program, &[&common_args, flags].concat())
            .unwrap();
    assert!(stderr.contains("peak busy") && !stderr.contains("growing"), "{stderr}");
    stdout
}

#[test]
#[cfg(all(feature = "candle", feature = "burn"))]
fn fused_optimizers_match_the_framework_losses() {
    for program in [env!("CARGO_BIN_EXE_train-candle"), env!("CARGO_BIN_EXE_train-burn")] {
        let [reference, fused] = ["own", "fused"]
            .map(|name| run_tiny_model(program, &["--optimizer", name]).output_bits);
        assert_eq!((reference.len(), fused.len()), (9, 9));
        assert!(
            reference
                .iter()
                .zip(fused)
                .all(|(&reference, fused)| (f32::from_bits(reference) - f32::from_bits(fused))
                    .abs()
                    < 1e-4)
        );
    }
}

#[test]
#[cfg(feature = "burn")]
fn learner_with_several_workers_reports_memory_without_a_growth_warning() {
    let log_directory = tempfile::tempdir().unwrap();
    let flags = ["--dashboard", log_directory.path().to_str().unwrap(), "--workers", "3"];
    let summary = assert_no_growth_warning(env!("CARGO_BIN_EXE_train-burn"), &flags);
    assert!(summary.contains("Busy Memory") && summary.contains("Peak Memory"), "{summary}");
}

macro_rules! trainer_suite {
    ($module:ident, $feature:literal, $program:literal) => {
        #[cfg(feature = $feature)]
        mod $module {
            use super::*;

            const PROGRAM: &str = env!(concat!("CARGO_BIN_EXE_", $program));

            #[test]
            fn losses_are_bit_identical_with_and_without_the_pool() {
                for model in ["mlp", "cnn"] {
                    let output =
                        run_trainer(PROGRAM, &["--model", model, "--epochs", "1", "--compare"])
                            .unwrap();
                    assert!(output.contains("Losses identical: yes"), "{output}");
                }
            }

            #[test]
            fn training_converges_and_reuses_buffers() {
                let output = run_trainer(PROGRAM, &["--epochs", "2"]).unwrap();
                assert!(output.contains("100.00"), "{output}");
                assert!(output.contains(" hits") && !output.contains(" 0 hits"), "{output}");
            }

            #[test]
            fn seed_changes_the_losses() {
                let [first, second] =
                    ["1", "2"].map(|seed| run_tiny_model(PROGRAM, &["--seed", seed]).output_bits);
                assert_eq!(first.len(), 9);
                assert_ne!(first, second);
            }

            #[test]
            fn pooled_batches_give_identical_losses() {
                let get_losses = |flags: &[&str]| run_tiny_model(PROGRAM, flags).output_bits;
                assert_eq!(get_losses(&["--pooled-batches"]), get_losses(&[]));
            }

            #[test]
            fn leak_free_run_prints_no_growth_warning() {
                assert_no_growth_warning(PROGRAM, &["--pooled-batches"]);
            }

            #[test]
            fn missing_data_directory_error_names_the_path() {
                let message =
                    crate::run_program(PROGRAM, &["--data", "no-such-directory", "--compare"])
                        .unwrap_err();
                assert!(
                    message.contains("cannot open the directory no-such-directory"),
                    "{message}"
                );
            }
        }
    };
}

trainer_suite!(ndarray, "ndarray", "train-ndarray");
trainer_suite!(candle, "candle", "train-candle");
trainer_suite!(burn, "burn", "train-burn");
