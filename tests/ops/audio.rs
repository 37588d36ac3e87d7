use mlx_rs::audio::{MelOptions, MelScale, hann_window, mel_filters};

use crate::harness::family;
use crate::support::assert_error;

#[test]
fn values_equal_pytorchs_and_transformers() {
    family("audio", |c| {
        for length in [0, 1, 2, 7, 400] {
            c.check_within(&format!("hann {length}"), 1e-6, || hann_window(length));
        }
        c.check_within("whisper", 1e-8, || mel_filters(16_000, 400, 80, ()));
        for (name, scale) in [("slaney", MelScale::Slaney), ("htk", MelScale::Htk)] {
            let band = MelOptions::new().scale(scale).f_min(125.0).f_max(7600.0);
            c.check_within(&format!("{name} by area"), 1e-8, || {
                mel_filters(22_050, 128, 10, band.clone())
            });
            c.check_within(&format!("{name} by height"), 1e-7, || {
                mel_filters(22_050, 128, 10, band.normalize(false))
            });
        }
        c.check_within("some empty", 1e-8, || mel_filters(8000, 16, 24, ()));
        c.check_within("odd n_fft", 1e-8, || mel_filters(8100, 81, 6, ()));
    });
}

#[test]
fn unusable_sizes_and_bands_are_refused() {
    assert_error(hann_window(-1), &["hann_window", "-1"]);
    assert_error(hann_window(i32::MAX), &["hann_window", "2147483647"]);
    assert_error(mel_filters(0, 400, 80, ()), &["mel_filters", "sample rate", "not 0"]);
    assert_error(mel_filters(16_000, -4, 80, ()), &["n_fft", "not -4"]);
    assert_error(mel_filters(16_000, 400, 0, ()), &["n_mels", "not 0"]);
    assert_error(mel_filters(16_000, i32::MAX, i32::MAX, ()), &["more than 33554432 weights"]);

    let band = |low, high| mel_filters(16_000, 400, 80, MelOptions::new().f_min(low).f_max(high));
    for (low, high) in [(-1.0, 8000.0), (0.0, 8001.0), (500.0, 500.0), (0.0, f64::NAN)] {
        assert_error(band(low, high), &["f_min", "f_max", "0 to 8000 Hz"]);
    }
    assert_error(band(500.0, 500f64.next_up()), &["too close for 80 filters"]);
}
