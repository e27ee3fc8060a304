//! Reports on unmodified transformers, checked against independent counters.

#![cfg(feature = "infer")]

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Mutex;

use examples::infer::Loader;
use examples::infer::bert::{Embedder, MINILM};
use pool_core::GlobalPool;
use pool_core::global::{self, MIN_TENSOR_BYTES};
use pool_core::observe::Report;

/// Busy, peak and allocated bytes. The lock serializes all threads' tensor allocations.
static BYTE_COUNTS: Mutex<[usize; 3]> = Mutex::new([0; 3]);

struct CountingAllocator(GlobalPool);

fn count_bytes<R>(old_size: usize, new_size: usize, call: impl FnOnce() -> R) -> R {
    let [old, new] =
        [old_size, new_size].map(|size| if size >= MIN_TENSOR_BYTES { size } else { 0 });
    if old + new == 0 {
        return call();
    }
    let [busy, peak, allocated] = &mut *BYTE_COUNTS.lock().unwrap();
    *busy = *busy - old + new;
    (*peak, *allocated) = (*busy.max(peak), *allocated + new);
    call()
}

// SAFETY: every call is forwarded unchanged to `GlobalPool`, which upholds the contract.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc` requires of the caller.
        count_bytes(0, layout.size(), || unsafe { self.0.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `layout` has a non-zero size, as `GlobalAlloc` requires of the caller.
        count_bytes(0, layout.size(), || unsafe { self.0.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller passes a live `block` of `self.0` with its `layout`, and a valid `size`.
        count_bytes(layout.size(), size, || unsafe { self.0.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live `block` of `self.0` with its `layout`.
        count_bytes(layout.size(), 0, || unsafe { self.0.dealloc(block, layout) });
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator(GlobalPool::new());

/// Runs `test` under `watch` in a child process, because the counters are process-wide.
fn run_isolated(test: impl FnOnce()) {
    const CHILD_VARIABLE: &str = "POOL_TEST_IS_ISOLATED";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return test();
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
            "--nocapture",
        ])
        .envs([(CHILD_VARIABLE, "1"), ("TENSOR_POOL", "watch")])
        // Each worker thread has a packing buffer, whose stack has no frame of the model.
        .env("RAYON_NUM_THREADS", "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    println!("{text}");
    assert!(output.status.success() && text.contains("1 passed"), "{}", output.status);
}

/// Returns the report, and asserts that its totals and tables equal the independent counts.
fn get_checked_report() -> Report {
    // The report allocates, so the lock must be released first.
    let counts = *BYTE_COUNTS.lock().unwrap();
    let report = global::report();
    println!("{report}");
    assert_eq!(
        [report.stats.busy_bytes, report.peak_busy_bytes, report.stats.allocated_bytes as usize],
        counts
    );
    assert_eq!(report.at_peak.iter().map(|row| row.bytes).sum::<usize>(), counts[1]);
    let site_sums = report.call_sites.iter().fold([0; 3], |[live, peak, allocated], site| {
        let site = site.counts;
        [live + site.live_bytes, peak + site.peak_bytes, allocated + site.allocated_bytes as usize]
    });
    assert_eq!(site_sums, counts);
    report
}

/// Asserts that no span was entered, and that each of the top three callers is in one of `modules`.
fn assert_top_callers(report: &Report, modules: &[&str]) {
    assert!(report.at_peak.iter().all(|row| row.span.is_empty()));
    for site in &report.call_sites[..3] {
        let function = &site.caller.as_ref().unwrap().function;
        assert!(modules.iter().any(|module| function.starts_with(module)), "{site:?}");
        assert!(site.counts.peak_bytes > 0 && !site.operation.is_empty(), "{site:?}");
    }
}

#[test]
fn the_top_call_sites_of_a_candle_transformer_are_its_own_functions() {
    use candle_core::{DType, Device, Tensor};
    use candle_transformers::models::bert::{BertModel, Config};
    run_isolated(|| {
        let config = Config {
            vocab_size: 256,
            hidden_size: 32,
            num_hidden_layers: 2,
            num_attention_heads: 4,
            intermediate_size: 128,
            ..Config::default()
        };
        let vars = candle_nn::VarMap::new();
        let builder = candle_nn::VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
        let model = BertModel::load(builder, &config).unwrap();
        let ids = Tensor::zeros((4, 192), DType::U32, &Device::Cpu).unwrap();
        let _output = model.forward(&ids, &ids, None).unwrap();
        assert_top_callers(&get_checked_report(), &["candle_transformers::models::bert::"]);
    });
}

#[test]
#[cfg(feature = "burn")]
fn the_top_call_sites_of_a_burn_transformer_are_its_own_functions() {
    use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
    use burn::tensor::{Device, Tensor};
    run_isolated(|| {
        let device = Device::flex().autodiff();
        let model = TransformerEncoderConfig::new(32, 128, 4, 2).init(&device);
        let input = TransformerEncoderInput::new(Tensor::<3>::ones([4, 256, 32], &device));
        let _output = model.forward(input);
        let modules = ["burn_nn::modules::attention::", "burn_nn::modules::transformer::"];
        assert_top_callers(&get_checked_report(), &modules);
    });
}

#[test]
#[ignore = "downloads MiniLM"]
fn report_names_the_peak_layer_and_matches_independent_byte_counts() {
    run_isolated(|| {
        examples::infer::install_tracing_layer();
        let model = Embedder::load(MINILM, Loader::Lean, &candle_core::Device::Cpu).unwrap();
        model.embed_batch(&model.encode_batch(&["word ".repeat(300)]).unwrap()).unwrap();
        let span = get_checked_report().peak_span;
        assert!(span.contains("encoder > layer#") && span.contains("self-attn"));
    });
}
