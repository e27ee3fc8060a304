//! The HTML report, rendered by a browser.

use std::path::Path;
use std::process::Command;

use pool_core::{DeviceStats, global, span, step};

use crate::isolation::{report_skip, run_isolated};
use crate::{MIB, allocate_block};

const MARKUP_NAME: &str = "</script><img src=x onerror=alert(1)>";

/// Returns the DOM above the scripts, after they have run. `None` if the test is skipped.
fn render_page(path: &Path) -> Option<String> {
    let is_installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let Some(browser) =
        ["chromium", "chromium-browser", "google-chrome"].into_iter().find(is_installed)
    else {
        report_skip("there is no Chromium on PATH");
        return None;
    };
    let mut command = Command::new(browser);
    command.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    command.args(["--disable-component-update", "--disable-sync", "--dump-dom"]);
    #[cfg(target_os = "linux")]
    // SAFETY: `geteuid` has no preconditions. Chromium's sandbox refuses to run as root.
    command.args((unsafe { libc::geteuid() } == 0).then_some("--no-sandbox"));
    let output = command
        .arg(format!("--user-data-dir={}", path.with_file_name("profile").display()))
        .arg(path)
        .output()
        .unwrap();
    let dom = String::from_utf8(output.stdout).unwrap();
    let (rendered, _) = dom
        .split_once("<script id=\"data\"")
        .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    Some(rendered.into())
}

#[test]
fn chromium_shows_the_totals_the_steps_and_the_layers() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("run.html");
    let train = || {
        global::register_device(MARKUP_NAME, || Some(DeviceStats::default()));
        for _ in 0..5 {
            let _model = span("model");
            drop(
                [(MARKUP_NAME, 3 * MIB), ("head", MIB)]
                    .map(|(name, bytes)| (span(name), allocate_block(bytes)).1),
            );
            std::thread::sleep(std::time::Duration::from_millis(5));
            step();
        }
    };
    if run_isolated(&format!("report={}", path.display()), train).is_none() {
        return;
    }
    let Some(rendered) = render_page(&path) else { return };

    let escaped = MARKUP_NAME.replace('<', "&lt;").replace('>', "&gt;");
    for expected in [
        "Peak busy<b>4.0 MiB</b>",
        "The peak was reached in model &gt; head.",
        "those of 16.0 KiB or more",
        "<td>model</td><td>2</td><td>4.0 MiB</td>",
        &format!("<td>model &gt; {escaped}</td><td>3.0 MiB</td>"),
        &format!("<td>{escaped}</td><td>0 B</td><td>n/a</td>"),
        "<td>3.0 MiB</td><td>5</td><td>15.0 MiB</td>",
        "<path class=\"busy\"",
        #[cfg(target_os = "linux")]
        "<polyline class=\"resident\"",
    ] {
        assert!(rendered.contains(expected), "{expected} is not in {rendered}");
    }
    assert_eq!(
        (rendered.matches("<line class=\"step\"").count(), rendered.matches("<img").count()),
        (5, 0)
    );
}

#[test]
fn chromium_shows_a_failed_allocation_with_its_span_as_text() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("run.html");
    let exceed_budget = || {
        let (_span, mut batch) = (span(MARKUP_NAME), Vec::<u8>::new());
        assert!(std::hint::black_box(&mut batch).try_reserve_exact(2 * MIB).is_err());
    };
    if run_isolated(&format!("budget=1M, report={}", path.display()), exceed_budget).is_none() {
        return;
    }
    let Some(rendered) = render_page(&path) else { return };
    assert!(rendered.contains("An allocation of 2.0 MiB failed: over budget"), "{rendered}");
    assert!(rendered.contains("&lt;img") && !rendered.contains("<img"), "{rendered}");
}

#[test]
#[cfg(feature = "call-stacks")]
fn chromium_zooms_and_searches_the_flame_graph_and_sums_repeated_layers() {
    const USER_ACTIONS: &str = r#"<script>
        const findFrame = name => [...document.querySelectorAll('#flame button')].find(frame => frame.textContent.endsWith(name));
        const widths = [findFrame("run_attention").style.width];
        findFrame("run_attention").click();
        widths.push(findFrame("run_attention").style.width, findFrame("run_feed_forward") ?? "hidden");
        findFrame("all").click();
        const searchField = document.getElementById("search");
        searchField.value = "FEED";
        searchField.dispatchEvent(new Event("input"));
        document.title = [...widths, document.querySelector(".match") === findFrame("run_feed_forward")];
    </script>"#;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("run.html");
    let run_layers = || {
        drop([20_000, 20_001].map(allocate_block));
        let _first = (span("layer 0"), crate::call_stacks::run_feed_forward()).1;
        let _second = (span("layer 1"), crate::call_stacks::run_attention()).1;
    };
    if run_isolated(&format!("report={}", path.display()), run_layers).is_none() {
        return;
    }
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + USER_ACTIONS).unwrap();
    let Some(rendered) = render_page(&path) else { return };
    for expected in [
        "<title>75%,100%,hidden,true</title>",
        "Matched 1.0 MiB (25.0%).",
        "<td>layer × 2</td><td>2</td><td>4.0 MiB</td>",
        "<td>layer 1</td><td>1</td><td>3.0 MiB</td>",
        "<td>19.5 KiB (20,001 B)</td>",
    ] {
        assert!(rendered.contains(expected), "{expected} is not in {rendered}");
    }
}
