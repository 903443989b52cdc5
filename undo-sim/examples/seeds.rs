//! Runs a range of seeds, or one seed with the history of its failure: `seeds FIRST [LAST]`.

use std::process::ExitCode;

fn main() -> ExitCode {
    let seeds: Result<Vec<u64>, _> = std::env::args().skip(1).map(|seed| seed.parse()).collect();
    let Ok(&[first, last] | &[first @ last]) = seeds.as_deref() else {
        eprintln!("usage: seeds FIRST [LAST]");
        return ExitCode::from(2);
    };
    let (mut recoveries, mut nested, mut faults, mut failures) = (0, 0, 0, 0);
    for seed in first..=last {
        match undo_sim::run_seed(seed) {
            Ok(report) => {
                recoveries += report.recoveries;
                nested += report.nested;
                faults += report.faults;
            }
            Err(failure) => {
                if first == last {
                    println!("{}", failure.history);
                }
                println!("{failure}");
                failures += 1;
            }
        }
    }
    println!("{recoveries} recoveries ({nested} nested), {faults} failed calls, {failures} seeds failed");
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
