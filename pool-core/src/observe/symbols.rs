//! Converts return addresses to frames, and finds the program's call into its framework.

use std::collections::{BTreeMap, BTreeSet};
use std::format;
use std::string::{String, ToString};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use super::report::Frame;
use super::report::text::format_call_site;
use crate::sys::call_stack::{RawSymbol, resolve_addresses};

/// Frames of these crates are omitted. Each name also covers `name_*`.
const RUNTIME_CRATES: &[&str] = &[
    "std",
    "core",
    "alloc",
    "test",
    "__rustc",
    "hashbrown",
    "rayon",
    "crossbeam",
    "bytemuck",
    "tracing",
    "pool_core",
];
/// Frames of these crates are operations. `candle_transformers` holds models, so it is not listed.
const FRAMEWORK_CRATES: &[&str] = &[
    "candle_core",
    "candle_nn",
    "burn",
    "cubecl",
    "ndarray",
    "pool_candle",
    "pool_burn",
    "pool_ndarray",
    "gemm",
    "matrixmultiply",
    "dyn_stack",
    "aligned_vec",
    "pulp",
    "macerator",
    "half",
    "safetensors",
];
/// Modules that differ from their crate: a path prefix, a part of their files' paths, and whether
/// they hold operations. burn's composite layers are models, and candle's wrappers are not.
const MODULE_OVERRIDES: &[(&str, &str, bool)] = &[
    ("burn_nn::modules::attention::", "/src/modules/attention/", false),
    ("burn_nn::modules::rnn::", "/src/modules/rnn/", false),
    ("burn_nn::modules::transformer::", "/src/modules/transformer/", false),
    ("candle_transformers::models::with_tracing::", "/src/models/with_tracing.rs", true),
];
const MAX_NAME_BYTES: usize = 200;

pub(super) struct Symbol {
    pub(super) frame: Frame,
    is_framework: bool,
}

/// The frames of a stack, outermost first, without those of the runtime.
#[derive(Default)]
pub(super) struct ResolvedStack(pub(super) Vec<Arc<Symbol>>);

/// The frames at one return address, outermost first, up to the global allocator.
pub(super) struct AddressFrames {
    symbols: Vec<Arc<Symbol>>,
    /// If true, the inner frames are the allocator's, which may be the program's own wrapper.
    enters_allocator: bool,
}

/// It is bounded by the binary's call instructions.
pub(super) type SymbolCache = BTreeMap<usize, AddressFrames>;

static SYMBOL_CACHE: Mutex<SymbolCache> = Mutex::new(BTreeMap::new());

pub(super) fn lock_symbol_cache() -> MutexGuard<'static, SymbolCache> {
    SYMBOL_CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds the missing `addresses` to the cache, unless there is too little memory to load symbols.
pub(super) fn load_symbols<'a>(addresses: impl Iterator<Item = &'a usize>) {
    let mut cache = lock_symbol_cache();
    let mut missing = BTreeSet::<usize>::new();
    missing.extend(addresses.filter(|address| !cache.contains_key(address)));
    if missing.is_empty() {
        return;
    }
    let missing = Vec::from_iter(missing);
    for (&address, symbols) in missing.iter().zip(resolve_addresses(&missing)) {
        let entry_index = symbols.iter().rposition(|symbol| is_allocator_entry(&symbol.name));
        let callers = symbols.into_iter().skip(entry_index.map_or(0, |index| index + 1)).rev();
        let symbols = callers.filter_map(classify_symbol).map(Arc::new).collect();
        cache.insert(address, AddressFrames { symbols, enters_allocator: entry_index.is_some() });
    }
}

/// Returns `None` unless [`load_symbols`] has resolved every address of `stack`.
pub(super) fn resolve_stack(stack: &[usize]) -> Option<ResolvedStack> {
    let cache = lock_symbol_cache();
    let mut symbols = Vec::new();
    for address in stack.iter().rev() {
        let frames = cache.get(address)?;
        symbols.extend_from_slice(&frames.symbols);
        if frames.enters_allocator {
            break;
        }
    }
    Some(ResolvedStack(symbols))
}

impl ResolvedStack {
    /// Returns the program's innermost frame, and the framework operation that it called.
    pub(super) fn find_call_site(&self) -> (Option<&Frame>, String) {
        let start =
            self.0.iter().rposition(|symbol| !symbol.is_framework).map_or(0, |index| index + 1);
        let names: Vec<_> =
            self.0[start..].iter().map(|symbol| shorten_name(&symbol.frame.function)).collect();
        // A backward pass is one call, so the operation that it runs is named too.
        let is_backward =
            |name: &&str| name.ends_with("backward") || name.ends_with("backward_step");
        let inner_name = names.iter().rposition(is_backward).and_then(|index| names.get(index + 1));
        let operation = match (names.first(), inner_name) {
            (Some(outer), Some(inner)) => format!("{outer} > {inner}"),
            (outer, _) => outer.copied().unwrap_or_default().into(),
        };
        (self.0[..start].last().map(|symbol| &symbol.frame), operation)
    }

    /// Returns the call site as text, which is empty for an unknown stack.
    pub(super) fn describe_call_site(&self) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        let (caller, operation) = self.find_call_site();
        format_call_site(caller, &operation).to_string()
    }

    /// Whether the name of any framework function contains `text`.
    pub(super) fn has_operation(&self, text: &str) -> bool {
        self.0.iter().any(|symbol| symbol.is_framework && symbol.frame.function.contains(text))
    }
}

fn is_allocator_entry(name: &str) -> bool {
    ["__rust_alloc", "__rust_realloc", "::GlobalAlloc>::"].iter().any(|text| name.contains(text))
}

/// Whether `name` is a method such as `<bool>::then` or `<[T]>::to_vec`, which only std can define.
fn is_primitive_method(name: &str) -> bool {
    name.strip_prefix('<').and_then(|rest| rest.split_once(">::")).is_some_and(|(type_name, _)| {
        !type_name.contains(" as ")
            && (type_name.starts_with(['[', '*']) || !type_name.contains("::"))
    })
}

/// Returns `None` for a frame of the runtime, or one whose crate is unknown, such as a C function.
fn classify_symbol(RawSymbol { name, file, line }: RawSymbol) -> Option<Symbol> {
    let mut function = simplify_name(&name);
    // Line tables alone give names without a path, so the crate comes from the directory.
    let crate_name: String = match (function.split_once("::"), &file) {
        _ if function.starts_with("__") || is_primitive_method(&name) => return None,
        (Some((crate_name, _)), _) => crate_name.into(),
        (None, Some(file)) if file.ends_with(".rs") => {
            let file = file.replace('\\', "/");
            let directory = file.rsplit_once("/src/").map_or("", |(directory, _)| directory);
            // A registry's directory ends in the version.
            let parts = directory.rsplit('/').next()?.split('-');
            Vec::from_iter(parts.take_while(|part| !part.contains('.'))).join("_")
        }
        (None, _) => return None,
    };
    let is_in = |crates: &[&str]| {
        let mut suffixes = crates.iter().filter_map(|name| crate_name.strip_prefix(name));
        suffixes.any(|suffix| suffix.is_empty() || suffix.starts_with('_'))
    };
    let module_override = MODULE_OVERRIDES.iter().find(|(prefix, path, _)| {
        let is_in_file = file.as_ref().is_some_and(|file| file.contains(path));
        function.starts_with(prefix)
            || (is_in_file && prefix.split("::").next() == Some(&crate_name))
    });
    // burn derives these methods for each model, and its optimizers call them.
    let is_derived = name.contains(" as burn_core::module::");
    let is_framework =
        is_derived || module_override.map_or_else(|| is_in(FRAMEWORK_CRATES), |module| module.2);
    let truncate_start = |text: &mut String| {
        drop(text.drain(..text.ceil_char_boundary(text.len().saturating_sub(MAX_NAME_BYTES))))
    };
    let mut file = file;
    file.iter_mut().chain([&mut function]).for_each(truncate_start);
    (!is_in(RUNTIME_CRATES))
        .then_some(Symbol { frame: Frame { function, file, line }, is_framework })
}

/// Removes generic arguments, and rewrites `<Type as Trait>::method` as `Type::method`.
fn simplify_name(name: &str) -> String {
    let name = name.replace("->", "");
    let (mut simplified, mut skip_depth) = (String::new(), 0);
    let mut rest = name.as_str();
    while let Some(character) = rest.chars().next() {
        if let Some(trait_name) = rest.strip_prefix(" as ").filter(|_| skip_depth == 0) {
            // A primitive type has no crate, so its trait stands in.
            if simplified.contains("::") {
                skip_depth = 1
            } else {
                simplified.clear()
            }
            rest = trait_name;
            continue;
        }
        match character {
            '<' if !simplified.is_empty() => skip_depth += 1,
            '>' if skip_depth > 0 => skip_depth -= 1,
            '<' | '>' | '&' | '*' | '[' | ']' | '(' | ')' => {}
            _ if skip_depth > 0 => {}
            // It ends a keyword such as `mut` or `dyn`.
            ' ' if !simplified.contains("::") => simplified.clear(),
            _ => simplified.push(character),
        }
        rest = &rest[character.len_utf8()..];
    }
    simplified.split("::").filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("::")
}

/// Returns the last two path segments before any closure, such as `Tensor::matmul`.
fn shorten_name(function: &str) -> &str {
    let path = function.split("::{").next().unwrap_or(function);
    path.rmatch_indices("::").nth(1).map_or(path, |(index, _)| &path[index + 2..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_call_site(frames: &[(&str, Option<&str>)]) -> (String, String) {
        let symbols = frames.iter().filter_map(|&(name, file)| {
            classify_symbol(RawSymbol { name: name.into(), file: file.map(Into::into), line: None })
        });
        let stack = ResolvedStack(symbols.map(Arc::new).collect());
        let (caller, operation) = stack.find_call_site();
        (caller.unwrap().function.clone(), operation)
    }

    #[test]
    fn names_lose_their_generic_arguments_and_traits() {
        for (name, expected) in [
            (
                "<gpt::Block<f32> as candle_core::Module>::forward::<fn() -> u8>",
                "gpt::Block::forward",
            ),
            ("<&mut a::B as core::ops::Add<&a::B>>::add::{closure#0}", "a::B::add::{closure#0}"),
            (
                "<f32 as alloc::vec::SpecFromElem>::from_elem::<alloc::Global>",
                "alloc::vec::SpecFromElem::from_elem",
            ),
            (
                "<<a::B as c::D>::run::{closure#0} as core::FnOnce<()>>::call",
                "a::B::run::{closure#0}::call",
            ),
            ("a::b::<impl a::C as d::E>::run", "a::b::run"),
            ("from_elem<f32>", "from_elem"),
        ] {
            assert_eq!(simplify_name(name), expected);
        }
    }

    #[test]
    fn a_backward_pass_is_split_by_operation() {
        let frames = [
            "main",
            "gpt::train",
            "<candle_core::tensor::Tensor>::backward",
            "<candle_core::tensor::Tensor>::matmul",
            "<candle_core::storage::Storage>::matmul",
            "alloc::vec::from_elem::<f32>",
            "__rustc::__rust_alloc",
        ];
        assert_eq!(
            find_call_site(&frames.map(|name| (name, None))),
            ("gpt::train".into(), "Tensor::backward > Tensor::matmul".into())
        );
    }

    #[test]
    fn methods_of_primitive_types_are_not_callers() {
        let frames = [
            "<gpt::Block<f32>>::forward",
            "<candle_core::tensor::Tensor>::cat",
            "<bool>::then::<u8, candle_core::cat::{closure#0}>",
            "<[gpt::Token<u32>]>::to_vec",
        ];
        assert_eq!(
            find_call_site(&frames.map(|name| (name, None))),
            ("gpt::Block::forward".into(), "Tensor::cat".into())
        );
    }

    #[test]
    fn composite_layers_of_burn_are_callers() {
        let directory = "/cargo/registry/src/index/burn-nn-0.22.1/src/modules";
        let [attention, linear] =
            ["attention/mha.rs", "linear.rs"].map(|file| format!("{directory}/{file}"));
        let frames = [
            ("main", Some("/gpt/src/main.rs")),
            ("attn_scores", Some(&*attention)),
            ("forward", Some(&*linear)),
        ];
        assert_eq!(find_call_site(&frames), ("attn_scores".into(), "forward".into()));
    }

    #[test]
    fn derived_methods_of_a_burn_model_are_not_callers() {
        let frames = [
            "gpt::train",
            "<burn_optim::ModuleOptimizer>::step",
            "<gpt::Model as burn_core::module::base::Module>::map::<burn_optim::Mapper>",
            "<burn_tensor::Tensor<2>>::add",
        ];
        assert_eq!(
            find_call_site(&frames.map(|name| (name, None))),
            ("gpt::train".into(), "ModuleOptimizer::step".into())
        );
    }

    #[test]
    fn with_only_line_tables_the_crate_comes_from_the_path() {
        let frames = [
            ("forward", Some("/home/gpt/src/model.rs")),
            ("matmul", Some("/cargo/registry/src/index/candle-core-0.11.1/src/tensor.rs")),
            ("from_elem<f32>", Some("/rustc/0123/library/alloc/src/vec/mod.rs")),
            ("malloc", Some("malloc/malloc.c")),
        ];
        assert_eq!(find_call_site(&frames), ("forward".into(), "matmul".into()));
    }
}
