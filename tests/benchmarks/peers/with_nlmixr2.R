# Theophylline without system noise, by FOCEi with standard errors.
# Takes a CSV file; prints the seconds of the first fit as ODEs, and of a warm fit in closed form.
suppressMessages(library(nlmixr2))
study <- read.csv(commandArgs(TRUE)[1])[c("ID", "TIME", "DV", "AMT", "EVID")]
closed <- function() {
  ini({
    lka <- 0; lcl <- log(2); lv <- log(20); add <- 1
    eka ~ 0.09; ecl ~ 0.09; ev ~ 0.09
  })
  model({
    ka <- exp(lka + eka); cl <- exp(lcl + ecl); v <- exp(lv + ev)
    linCmt() ~ add(add)
  })
}
equations <- function() {
  ini({
    lka <- 0; lcl <- log(2); lv <- log(20); add <- 1
    eka ~ 0.09; ecl ~ 0.09; ev ~ 0.09
  })
  model({
    ka <- exp(lka + eka); cl <- exp(lcl + ecl); v <- exp(lv + ev)
    d/dt(gut) <- -ka * gut
    d/dt(central) <- ka * gut - cl / v * central
    conc <- central / v
    conc ~ add(add)
  })
}
seconds <- function(model) {
  control <- foceiControl(print = 0, calcTables = FALSE)
  system.time(suppressMessages(nlmixr2(model, study, "focei", control)))[["elapsed"]]
}
first <- seconds(equations)
cat("\n[", first, ",", min(replicate(4, seconds(closed))), "]\n")
