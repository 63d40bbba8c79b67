//! Dates and lengths of time, as spreadsheets and Slurm write them.

use std::time::Duration;

use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::TimeZone};

/// The forms whose order is not in doubt. With dots, the day comes first.
const DAYS: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y"];
const CLOCKS: [&str; 5] = [" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", ""];
/// A smaller number is no Unix time. It may be a spreadsheet's count of days.
const EARLIEST: i64 = 100_000_000;
/// A greater one is in milliseconds.
pub(super) const LATEST: i64 = 10_000_000_000;

/// A date in Unix seconds, if the month comes first and if the day does. One without a zone is taken as UTC.
pub(super) fn date(text: &str) -> [Option<i64>; 2] {
    let seconds = |time: DateTime| Some(time.to_zoned(TimeZone::UTC).ok()?.timestamp().as_second());
    let in_form = |day: &str| {
        let time = CLOCKS
            .iter()
            .find_map(|clock| strtime::parse([day, clock].concat(), text).ok()?.to_datetime().ok())?;
        // `%Y` takes two digits too.
        seconds(time).filter(|_| time.year() >= 1900)
    };
    let certain = (text.parse::<i64>().ok().filter(|it| (EARLIEST..=LATEST).contains(it)))
        .or_else(|| Some(text.parse::<Timestamp>().ok()?.as_second()))
        .or_else(|| seconds(text.parse().ok().filter(|_| text.contains('-'))?))
        .or_else(|| DAYS.into_iter().find_map(in_form));
    // With slashes, spreadsheets write a year of two digits last.
    let in_order = |day: &str| in_form(&format!("{day}/%Y")).or_else(|| in_form(&format!("{day}/%y")));
    certain.map_or_else(|| ["%m/%d", "%d/%m"].map(in_order), |date| [Some(date); 2])
}

/// `[D-]H:MM:SS`, or a time with its units. Slurm writes `MM:SS` too, which in a spreadsheet would be hours and minutes.
pub(super) fn length(text: &str, is_slurms: bool) -> Option<Duration> {
    if !text.contains(':') {
        return humantime::parse_duration(text).ok();
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts =
        clock.split(':').map(|part| part.parse::<u32>().ok().map(u64::from)).collect::<Option<Vec<_>>>()?;
    let (hours, minutes, seconds) = match parts[..] {
        [hours, minutes @ ..60, seconds @ ..60] => (hours, minutes, seconds),
        [minutes, seconds @ ..60] if is_slurms && clock == text => (0, minutes, seconds),
        _ => return None,
    };
    Some(Duration::from_secs(
        ((u64::from(days.parse::<u32>().ok()?) * 24 + hours) * 60 + minutes) * 60 + seconds,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_read_in_any_form_that_is_not_in_doubt() {
        let forms = "2026-03-01T14:05:00|2026-03-01 14:05|2026-03-01T15:05:00+01:00|2026/03/01 14:05:00|01.03.2026 14:05|\
                     1 Mar 2026 2:05 PM|March 1, 2026 14:05|1772373900";
        for text in forms.split('|') {
            assert_eq!(date(text), [Some(1_772_373_900); 2], "{text}");
        }
        assert_eq!(
            ["3/1/2026 14:05", "3/1/26 14:05"].map(date),
            [[Some(1_772_373_900), Some(1_767_449_100)]; 2]
        );
        assert_eq!(
            ["46082.58", "46082", "26-3-1 14:05", "1772373900000", "Unknown"].map(date),
            [[None; 2]; 5]
        );
    }

    #[test]
    fn a_length_has_three_parts_or_a_unit_unless_slurm_wrote_it() {
        let seconds = |text, is_slurms| length(text, is_slurms).map(|it| it.as_secs());
        assert_eq!(
            ["1-02:03:04", "26:03:04", "26h 3m 4s"].map(|text| seconds(text, false)),
            [Some(93_784); 3]
        );
        assert_eq!([true, false].map(|is_slurms| seconds("10:30", is_slurms)), [Some(630), None]);
        assert_eq!(["90", "1:60:00", "-1:00:00", "1-02:03"].map(|text| seconds(text, true)), [None; 4]);
    }
}
