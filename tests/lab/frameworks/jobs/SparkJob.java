import java.util.ArrayList;
import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.unsafe.Platform;

/** Spark driver. args[0] selects its behaviour. */
public class SparkJob {
  static void exhaustHeap() {
    List<long[]> arrays = new ArrayList<>();
    while (true) arrays.add(new long[1 << 20]);
  }

  static void allocateNativeMemory(long byteCount) throws InterruptedException {
    Platform.setMemory(Platform.allocateMemory(byteCount), (byte) 1, byteCount);
    Thread.sleep(60_000);
  }

  public static void main(String[] args) throws Exception {
    SparkConf conf = new SparkConf();
    if (args[0].equals("slow-start")) Thread.sleep(60_000);
    if (args[0].equals("local-master")) conf.setMaster("local[1]");
    JavaSparkContext context = new JavaSparkContext(conf);
    switch (args[0]) {
      case "count", "local-master" -> context.parallelize(List.of(1, 2), 1).count();
      case "driver-exception" -> throw new IllegalStateException(
          "Table sales.orders has no partition dt=2027-01-06; source "
              + "jdbc:postgresql://db.lab.example/sales?user=etl&password=PlantedJdbc55");
      case "driver-heap" -> exhaustHeap();
      case "executor-native-memory" ->
          context.parallelize(List.of(1), 1).foreach(value -> allocateNativeMemory(900L << 20));
      default -> throw new IllegalArgumentException("Unknown behaviour args[0]=" + args[0]);
    }
    context.stop();
  }
}
