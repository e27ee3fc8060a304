//! The grammar of `TENSOR_POOL`: flags and `key=value` pairs, separated by commas, semicolons or
//! whitespace.

use core::str::FromStr;
use core::time::Duration;
use std::string::String;

use super::{ReportTo, Settings};

const VALID_SETTINGS: &str = "off, cache=SIZE, budget=SIZE, idle=DURATION, huge_pages=off, \
    release_thread=off, poison, watch, report, report=FILE";

/// An invalid setting. Its message names the setting and the cause, and lists the valid settings.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "bad setting `{:.200}`: {cause} (valid: {VALID_SETTINGS})",
    .text.escape_debug().collect::<String>()
)]
pub struct BadSetting {
    text: String,
    cause: &'static str,
}

/// Returns false if `text` disables the pool. It never allocates, so the first allocation may call it.
pub(crate) fn is_enabled(text: &[u8]) -> bool {
    split_settings(text)
        .filter_map(|setting| parse_switch(str::from_utf8(setting).ok()?).ok())
        .last()
        .unwrap_or(true)
}

impl Settings {
    /// Applies each setting in `text`. An invalid one is passed to `on_error`, and the others still apply.
    pub(crate) fn apply(&mut self, text: &[u8], mut on_error: impl FnMut(BadSetting)) {
        for setting in split_settings(text) {
            let result = str::from_utf8(setting).map_err(|_| "it is not UTF-8");
            if let Err(cause) = result.and_then(|setting| self.apply_setting(setting)) {
                on_error(BadSetting { text: String::from_utf8_lossy(setting).into(), cause });
            }
        }
    }

    fn apply_setting(&mut self, setting: &str) -> Result<(), &'static str> {
        let (key, value) = match setting.split_once('=') {
            Some((key, value)) => (key.trim(), Some(unquote(value))),
            None => (setting, None),
        };
        let parse_flag = || value.map_or(Ok(true), parse_switch);
        match key.to_lowercase().replace(['-', '_'], "").as_str() {
            // `cache=off` caches nothing, whereas `budget=off` removes the limit.
            "cache" if value.is_some_and(|value| is_one_of(value, &["off"])) => {
                self.max_free_bytes = Some(0)
            }
            "cache" => self.max_free_bytes = parse_limit(value)?,
            "budget" => self.budget_bytes = parse_limit(value)?,
            "idle" => self.idle_delay = parse_delay(value)?,
            "hugepages" => self.huge_pages = parse_flag()?,
            "releasethread" => self.release_thread = parse_flag()?,
            "poison" => self.poison = parse_flag()?,
            "watch" => self.watch = parse_flag()?,
            "report" => {
                self.report = parse_flag()
                    .map(|on| on.then_some(ReportTo::Stderr))
                    .or_else(|_| parse_report_path(value))?
            }
            _ => drop(parse_switch(setting).map_err(|_| "unknown setting")?),
        }
        Ok(())
    }
}

/// Parses the syntax of `TENSOR_POOL`. `off` is an error: only the variable can disable the pool.
impl FromStr for Settings {
    type Err = BadSetting;

    fn from_str(text: &str) -> Result<Self, BadSetting> {
        let (mut settings, mut first_error) = (Self::default(), None);
        settings.apply(text.as_bytes(), |error| first_error = first_error.take().or(Some(error)));
        if !is_enabled(text.as_bytes()) {
            return Err(BadSetting {
                text: "off".into(),
                cause: "only TENSOR_POOL can turn the pool off",
            });
        }
        first_error.map_or(Ok(settings), Err)
    }
}

/// Splits `text` into settings without allocating.
fn split_settings(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = unquote_bytes(text);
    let settings = core::iter::from_fn(move || {
        rest = rest.trim_ascii_start();
        let setting = rest.get(..find_setting_end(rest)).filter(|_| !rest.is_empty())?;
        rest = rest.get(setting.len() + 1..).unwrap_or_default();
        Some(unquote_bytes(setting))
    });
    settings.filter(|setting| !setting.is_empty())
}

/// Returns the index of the separator after the first setting of `text`, or its length.
fn find_setting_end(text: &[u8]) -> usize {
    let is_digit = |index: usize| text.get(index).is_some_and(u8::is_ascii_digit);
    let value_start = text.iter().position(|&byte| !is_key_byte(byte) && byte != b' ');
    let value_start = value_start.filter(|&index| text[index] == b'=').map(|index| index + 1);
    let is_separator = |&index: &usize| {
        let value = value_start.and_then(|start| text.get(start..index)).map(unquote_bytes);
        // A report path may contain spaces and semicolons, up to its extension.
        let is_in_path = || {
            get_key(text).eq_ignore_ascii_case(b"report")
                && value.is_some_and(|value| {
                    str::from_utf8(value)
                        .is_ok_and(|value| parse_switch(value).is_err() && !is_report_path(value))
                })
        };
        match text[index] {
            // `1,5G` is rejected whole and not read as 1.
            b',' => !(is_digit(index.wrapping_sub(1)) && is_digit(index + 1)),
            b'\n' => true,
            b';' => !is_in_path(),
            b' ' | b'\t' if !value.is_some_and(<[u8]>::is_empty) => {
                let next_key = get_key(&text[index + 1..]);
                // `poison off` may mean `poison=off`, so only a value ends before `off`.
                let is_off = value.is_some() && next_key.eq_ignore_ascii_case(b"off");
                (is_off || is_known_key(next_key)) && !is_in_path()
            }
            _ => false,
        }
    };
    (0..text.len()).find(is_separator).unwrap_or(text.len())
}

fn is_key_byte(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || matches!(byte, b'-' | b'_')
}

fn get_key(text: &[u8]) -> &[u8] {
    text.split(|&byte| !is_key_byte(byte)).next().unwrap_or_default()
}

fn is_known_key(key: &[u8]) -> bool {
    let letters = key.iter().filter(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_lowercase);
    ["cache", "budget", "idle", "hugepages", "releasethread", "poison", "watch", "report"]
        .iter()
        .any(|known| letters.clone().eq(known.bytes()))
}

fn is_report_path(path: &str) -> bool {
    let extension = std::path::Path::new(path).extension().and_then(|extension| extension.to_str());
    let is_pprof = path
        .len()
        .checked_sub(6)
        .and_then(|start| path.get(start..))
        .is_some_and(|suffix| is_one_of(suffix, &[".pb.gz"]));
    is_pprof || is_one_of(extension.unwrap_or_default(), &["json", "html", "htm"])
}

fn unquote_bytes(text: &[u8]) -> &[u8] {
    str::from_utf8(text).map_or(text, |text| unquote(text).as_bytes())
}

/// `cmd.exe` and Docker's env files keep the quotes that a shell would strip.
fn unquote(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    let strip_quotes = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
    };
    ['"', '\''].into_iter().find_map(strip_quotes).unwrap_or(text).trim()
}

fn is_one_of(text: &str, candidates: &[&str]) -> bool {
    candidates.iter().any(|setting| text.eq_ignore_ascii_case(setting))
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    let is_on = is_one_of(text, &["on", "true", "yes", "1"]);
    (is_on || is_one_of(text, &["off", "false", "no", "0"]))
        .then_some(is_on)
        .ok_or("expected on or off")
}

fn parse_limit(value: Option<&str>) -> Result<Option<usize>, &'static str> {
    let text = value.unwrap_or_default();
    if is_one_of(text, &["none", "unlimited", "off"]) {
        return Ok(None);
    }
    let text = text.replace(char::is_whitespace, " ");
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok();
    let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
    bytes.map(Some).ok_or("expected a size such as 512M, 1.5GiB or unlimited")
}

fn parse_delay(value: Option<&str>) -> Result<Duration, &'static str> {
    let text = value.unwrap_or_default().replace(char::is_whitespace, "").to_lowercase();
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let never = || is_one_of(&text, &["never", "off"]).then_some(Duration::MAX);
    let parsed = humantime::parse_duration(&text).ok().or_else(seconds).or_else(never);
    parsed.ok_or("expected a duration such as 500ms, 10s or never")
}

fn parse_report_path(value: Option<&str>) -> Result<Option<ReportTo>, &'static str> {
    let path = std::path::Path::new(value.unwrap_or_default());
    if !is_report_path(value.unwrap_or_default()) {
        return Err("expected a file that ends in .json, .html or .pb.gz");
    }
    if !cfg!(feature = "call-stacks")
        && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"))
    {
        return Err("a pprof profile needs pool-core's call-stacks feature");
    }
    // Shells do not expand `~` after `report=`.
    let path = match path.strip_prefix("~") {
        Ok(relative) => std::env::home_dir().ok_or("`~` needs a home directory")?.join(relative),
        Err(_) => path.into(),
    };
    Ok(Some(ReportTo::File(path)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::string::ToString;
    use std::vec::Vec;

    fn parse(text: &str) -> Settings {
        text.parse().unwrap()
    }

    #[test]
    fn off_is_parsed_with_any_case_quotes_and_whitespace() {
        for text in [
            "off",
            "OFF",
            " Off\r\n",
            "\"off\"",
            "'off'",
            "off,",
            "on, off",
            "0",
            "\u{feff}false",
            "\"poison\",off",
        ] {
            assert!(!is_enabled(text.as_bytes()), "{text:?}");
        }
        for text in ["", "poison=off", "off,on", "report=a,0ff.json"] {
            assert!(is_enabled(text.as_bytes()), "{text:?}");
        }
    }

    #[test]
    fn sizes_are_parsed_in_common_notations() {
        for text in ["1536M", "1.5GiB", "1.5 gb", "1.5\u{a0}G", "1536Mi", "1610612736", " '1.5g' "]
        {
            assert_eq!(
                parse(&std::format!("Budget = {text}")).budget_bytes,
                Some(3 << 29),
                "{text}"
            );
        }
        assert_eq!(parse("cache=0").max_free_bytes, Some(0));
    }

    #[test]
    fn every_key_sets_its_field() {
        let text = "cache=1K, budget=2K, idle=1.5 s, huge-pages=off, RELEASE_THREAD=no, poison, watch, report=\"My Run.HTML\"";
        let expected = Settings {
            max_free_bytes: Some(1024),
            idle_delay: Duration::from_millis(1500),
            release_thread: false,
            huge_pages: false,
            budget_bytes: Some(2048),
            poison: true,
            watch: true,
            report: Some(ReportTo::File("My Run.HTML".into())),
        };
        assert_eq!(parse(text), expected);
        assert_eq!(parse("idle=2,report").idle_delay, Duration::from_secs(2));
    }

    #[test]
    fn semicolons_spaces_and_newlines_separate_settings() {
        let expected = parse("budget=1G,idle=10s,poison,report=my run.json,watch");
        for separator in [";", " ; ", " ", "\t", "\n", "\r\n"] {
            let settings = ["budget = 1 G", "idle=10 s", "poison", "report=my run.json", "watch"];
            assert_eq!(parse(&settings.join(separator)), expected, "{separator:?}");
            assert!(!is_enabled(["budget=1G", "off"].join(separator).as_bytes()));
        }
        assert!(is_enabled(b"poison = off") && is_enabled(b"poison off"));
        assert!("poison off".parse::<Settings>().is_err());
    }

    #[test]
    fn a_report_path_may_contain_separators() {
        for path in ["a;b.json", "my watch list.json", "runs/lr=3 idle=2.html"] {
            let settings = parse(&std::format!("report={path} budget=1K"));
            assert_eq!(settings.report, Some(ReportTo::File(path.into())));
            assert_eq!(settings.budget_bytes, Some(1024));
        }
        assert_eq!(parse("report=on watch"), parse("report,watch"));
    }

    #[test]
    fn off_is_a_valid_value_and_a_tilde_is_expanded() {
        assert_eq!(parse("cache=off,idle=OFF,budget=off"), parse("cache=0,idle=never"));
        let expected = std::env::home_dir().unwrap().join("run.json");
        assert_eq!(parse("report=~/run.json").report, Some(ReportTo::File(expected)));
    }

    #[test]
    fn an_invalid_setting_is_named_on_one_line_and_the_others_apply() {
        for invalid in [
            "fast",
            "budget=1,5G",
            "budget=-1",
            "cache",
            "cache=99999999T",
            "idle=soon",
            "poison=2",
            "report=run.txt",
        ] {
            let (mut settings, mut messages) = (Settings::default(), Vec::new());
            settings.apply(std::format!("{invalid},watch").as_bytes(), |error| {
                messages.push(error.to_string())
            });
            assert_eq!(settings, parse("watch"));
            assert!(
                messages.len() == 1
                    && messages[0].contains(invalid)
                    && messages[0].contains(VALID_SETTINGS),
                "{messages:?}"
            );
        }
        assert_eq!("a\nb".parse::<Settings>().unwrap_err().to_string().lines().count(), 1);
    }
}
